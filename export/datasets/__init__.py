"""Readers that convert labelled gaze datasets to one convention. They do not import torch."""
