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


def gate_and_mul(gate: torch.Tensor, x: torch.Tensor, activation: str) -> torch.Tensor:
    if activation in ("sigmoid", "silu"):
        return gate.double().sigmoid() * x * (gate if activation == "silu" else 1)
    return gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * x
