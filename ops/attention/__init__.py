"""Paged attention: a plan divides the work, one kernel does it, one merges what was split."""
