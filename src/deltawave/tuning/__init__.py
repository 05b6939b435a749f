"""Measurement: the benchmark and its peers, the sweep, and the choice of defaults."""
