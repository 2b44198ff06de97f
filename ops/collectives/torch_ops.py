"""The collective ops on torch."""

import torch

from vllm_plugin.ops.collectives.all_reduce import Ranks
from vllm_plugin.ops.norm.torch_ops import rms_norm
from vllm_plugin.ops.precision import widen


def all_reduce_add_norm(
    stream: torch.Tensor,
    part: torch.Tensor,
    ranks: Ranks,
    *,
    norm_weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
) -> torch.Tensor | None:
    stream.copy_(widen(stream) + widen(ranks.all_reduce(part)))
    if norm_weight is None:
        return None
    return rms_norm(stream, norm_weight, eps, weight_offset=norm_offset)
