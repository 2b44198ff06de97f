"""The activation ops on torch."""

import torch

from vllm_plugin.ops.activation import reference


def gelu(x: torch.Tensor, *, approximate: str = "none") -> torch.Tensor:
    return reference.gelu(x, approximate=approximate).to(x.dtype)


def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    return reference.silu_and_mul(x).to(x.dtype)


def gelu_and_mul(x: torch.Tensor, *, approximate: str = "none") -> torch.Tensor:
    return reference.gelu_and_mul(x, approximate=approximate).to(x.dtype)


def gate_and_mul(gate: torch.Tensor, x: torch.Tensor, activation: str) -> torch.Tensor:
    return reference.gate_and_mul(gate, x, activation).to(x.dtype).contiguous()
