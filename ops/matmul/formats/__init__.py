"""The formats of quantised weights: one file each, listed in `registry.py`."""
