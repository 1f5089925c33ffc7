"""Cameras, network streams, video files and image files, read as timestamped frames."""
