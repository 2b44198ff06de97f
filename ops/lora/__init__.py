"""LoRA, with an adapter of its own for each token: shrink by its A, then expand by its B."""
