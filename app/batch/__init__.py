"""Tracks many files: jobs, worker processes, and the layout of their outputs."""
