"""Prefill's benchmark, its peers and its sweep."""
