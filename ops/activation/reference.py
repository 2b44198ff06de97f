"""The activations in plain float64 torch, for checking the kernels."""

import torch
import torch.nn.functional as F


def gelu(x: torch.Tensor, *, approximate: str = "none") -> torch.Tensor:
    return F.gelu(x.double(), approximate=approximate)


def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.double().chunk(2, dim=-1)
    return F.silu(gate) * up


def gelu_and_mul(x: torch.Tensor, *, approximate: str = "none") -> torch.Tensor:
    gate, up = x.double().chunk(2, dim=-1)
    return F.gelu(gate, approximate=approximate) * up
