"""The torch networks and the shipped weights. Module attribute names are checkpoint keys."""
