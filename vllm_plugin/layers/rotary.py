"""Rotary embedding. Scaled kinds differ only in their table, so one forward serves them all."""

from typing import Any

import torch
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding

from vllm_plugin import ops


def _forward_oot(
    self: Any, positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """In place, as vLLM's CUDA kernel is."""
    positions = positions.flatten()
    heads = (positions.shape[0], -1, self.head_size)
    ops.rotary_embedding(
        positions,
        query.view(heads),
        None if key is None else key.view(heads),
        self.cos_sin_cache.to(query.device),
        neox=self.is_neox_style,
    )
    return query, key


# vLLM matches a replacement by the exact class name, so each kind needs its own.
for _kind in (RotaryEmbedding, *RotaryEmbedding.__subclasses__()):
    if _kind.forward_native is RotaryEmbedding.forward_native:
        _members = {"forward_oot": _forward_oot, "__module__": __name__}
        _kind.register_oot(type(f"Triton{_kind.__name__}", (_kind,), _members))


@MRotaryEmbedding.register_oot
class TritonMRotaryEmbedding(MRotaryEmbedding):
    """vLLM has a Triton kernel for positions in time, height and width."""

    def forward_oot(self, positions: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if positions.ndim == 1:
            return _forward_oot(self, positions, *args, **kwargs)
        if positions.stride(0) == 0:  # The fast step's are the same on all axes.
            return _forward_oot(self, positions[0], *args, **kwargs)
        return self.forward_cuda(positions, *args, **kwargs)
