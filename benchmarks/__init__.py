"""Benchmarks that are too slow or too hardware-dependent for the test suite."""
