"""Layer fusions: a few kernels in place of the forward of a decoder layer that vLLM has built.

The layer keeps its modules, weights and names. docs/architecture.md says how one is recognised.
"""
