"""The gated delta net: its layer, and the backend that finds each request's state."""
