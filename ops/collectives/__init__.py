"""Collectives between ranks, with the work around them."""
