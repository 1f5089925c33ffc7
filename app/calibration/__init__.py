"""Calibration: maps gaze to screen points, and stores the result as a profile."""
