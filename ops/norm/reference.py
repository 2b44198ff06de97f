"""The norms in plain float64 torch, for checking the kernels."""

import torch
import torch.nn.functional as F


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor | None, eps: float, *, weight_offset: float = 0.0
) -> torch.Tensor:
    scale = None if weight is None else weight.double() + weight_offset
    return F.rms_norm(x.double(), x.shape[-1:], scale, eps)


def layer_norm(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float
) -> torch.Tensor:
    return F.layer_norm(x.double(), x.shape[-1:], weight.double(), bias.double(), eps)
