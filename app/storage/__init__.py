"""Atomic file writes, file locks, user directories and CSV input."""
