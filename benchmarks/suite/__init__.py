"""Carpool beside other inference servers. `benchmarks/compare.py` is the way in."""
