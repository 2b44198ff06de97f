"""Measured tiles: the sweep that finds them, their tables, and the policy that reads those."""
