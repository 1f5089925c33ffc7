"""Renders training images with exact gaze labels by redirecting the eyes of portraits."""
