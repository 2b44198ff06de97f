"""The fast step: a step made of stages, and for decodes a single CUDA graph."""
