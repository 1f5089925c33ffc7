"""Measures gaze error on labelled frames. It does not import torch."""
