"""The norms' formulas in plain torch, unrounded."""

import torch

from vllm_plugin.ops.checks import checked_eps
from vllm_plugin.ops.precision import widen


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor | None, eps: float, *, weight_offset: float = 0.0
) -> torch.Tensor:
    x = widen(x)
    normed = x * (x.square().mean(-1, keepdim=True) + checked_eps(eps)).rsqrt()
    return normed if weight is None else normed * (widen(weight) + weight_offset)


def layer_norm(
    x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float
) -> torch.Tensor:
    x = widen(x)
    normed = rms_norm(x - x.mean(-1, keepdim=True), weight, eps)
    return normed if bias is None else normed + widen(bias)
