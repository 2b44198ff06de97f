"""The fast step: a whole decode step as one CUDA graph, made of stages."""
