"""Offline tile tuning: the sweep, the tables that it saves, and the policy that reads them."""
