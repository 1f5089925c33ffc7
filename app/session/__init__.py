"""The frame loop, and its consumers: playback, background tracking and the benchmark."""
