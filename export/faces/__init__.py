"""Trains and evaluates the face recognition networks."""
