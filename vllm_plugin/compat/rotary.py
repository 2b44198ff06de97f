"""The tables of vLLM's rotary embeddings, in private names."""

from torch import nn
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase


def recompute_short_tables(model: nn.Module, positions: int) -> None:
    """Compute anew, on the default device, each table that has fewer rows than `positions`."""
    for rope in model.modules():
        if not isinstance(rope, RotaryEmbeddingBase) or "cos_sin_cache" not in rope._buffers:
            continue
        if len(rope.cos_sin_cache) < positions:
            rope.cos_sin_cache = rope._compute_cos_sin_cache().to(rope.cos_sin_cache.dtype)
