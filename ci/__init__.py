"""What CI runs; see docs/contributing.md."""
