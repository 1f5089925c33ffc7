"""Loads, prepares and batches training data."""
