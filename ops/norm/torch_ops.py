"""The norm ops on torch."""

import torch

from vllm_plugin.ops.norm import reference
from vllm_plugin.ops.precision import widen


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor | None, eps: float, *, weight_offset: float = 0.0
) -> torch.Tensor:
    return reference.rms_norm(x, weight, eps, weight_offset=weight_offset).to(x.dtype).contiguous()


def add_rms_norm(
    x: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor | None,
    eps: float,
    *,
    weight_offset: float = 0.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    total = (widen(x) + widen(residual)).contiguous()
    normed = reference.rms_norm(total, weight, eps, weight_offset=weight_offset)
    return normed.to(x.dtype), total.to(x.dtype)


def rms_norm_into(
    stream: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    eps: float,
    *,
    weight_offset: float = 0.0,
    scale: torch.Tensor | None = None,
) -> None:
    total = widen(stream) + reference.rms_norm(x, weight, eps, weight_offset=weight_offset)
    stream.copy_(total if scale is None else total * widen(scale))


def layer_norm(
    x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float
) -> torch.Tensor:
    return reference.layer_norm(x, weight, bias, eps).to(x.dtype).contiguous()
