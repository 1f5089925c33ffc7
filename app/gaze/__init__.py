"""Gaze estimation for a tracked face, and the events derived from it."""
