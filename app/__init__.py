"""The runtime application: frame sources, inference, outputs and UI. It does not import torch."""
