"""Quantised checkpoints. vLLM reads their settings and shards them, and our kernels run them."""
