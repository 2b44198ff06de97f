"""The activations' formulas in plain torch, unrounded."""

import math

import torch
import torch.nn.functional as F

from vllm_plugin.ops.precision import widen


def activate(x: torch.Tensor, activation: str) -> torch.Tensor:
    """Apply "sigmoid", "silu", "gelu" or "gelu_tanh"."""
    x = widen(x).clamp(min=-1e30)  # Minus infinity gives 0, not NaN.
    if activation in ("sigmoid", "silu"):
        return x.sigmoid() if activation == "sigmoid" else F.silu(x)
    # torch's own GELU is coarser in fp32, and makes NaN of infinity.
    if activation == "gelu_tanh":
        return x * torch.sigmoid(2 * (2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))
    return x * (1 + torch.erf(x * 0.5**0.5)) / 2


def gate_and_mul(gate: torch.Tensor, x: torch.Tensor, activation: str) -> torch.Tensor:
    return activate(gate, activation) * widen(x)


def gelu(x: torch.Tensor, *, approximate: str = "none") -> torch.Tensor:
    return activate(x, {"none": "gelu", "tanh": "gelu_tanh"}[approximate])


def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.tensor_split(2, dim=-1)
    return gate_and_mul(gate, up, "silu")


def gelu_and_mul(x: torch.Tensor, *, approximate: str = "none") -> torch.Tensor:
    gate, up = x.tensor_split(2, dim=-1)
    return gelu(gate, approximate=approximate) * widen(up)
