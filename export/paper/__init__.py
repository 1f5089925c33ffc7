"""The tables and figures of Wang et al. 2023, "GazeCaps"."""
