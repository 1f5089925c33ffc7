"""Regenerates the shipped clips, the tracker networks and the mean face."""
