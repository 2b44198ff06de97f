"""The LoRA ops on torch."""

from collections.abc import Sequence

import torch

from vllm_plugin.ops.lora import reference
from vllm_plugin.ops.lora.adapters import Adapters
from vllm_plugin.ops.matmul.formats.base import QuantisedWeight
from vllm_plugin.ops.matmul.torch_ops import rounded_result
from vllm_plugin.ops.precision import widen


def lora_shrink(x: torch.Tensor, a: Sequence[torch.Tensor], slots: torch.Tensor) -> torch.Tensor:
    return reference.shrink(x, a, slots)


def lora_expand(
    out: torch.Tensor, shrunk: torch.Tensor, b: Sequence[torch.Tensor], slots: torch.Tensor
) -> None:
    out.copy_(widen(out) + reference.expand(shrunk, b, slots))


def add_lora(out: torch.Tensor, x: torch.Tensor, adapters: Adapters) -> torch.Tensor:
    return out.copy_(reference.add_lora(out, x, adapters))


def lora_linear(
    x: torch.Tensor,
    weight: torch.Tensor | QuantisedWeight,
    adapters: Adapters,
    bias: torch.Tensor | None = None,
    *,
    norm_weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
    activation: str | None = None,
    add_to: torch.Tensor | None = None,
    unrounded: bool = False,
) -> torch.Tensor:
    result = reference.lora_linear(
        x, weight, adapters, bias, norm_weight=norm_weight, eps=eps, norm_offset=norm_offset,
        activation=activation, add_to=add_to,
    )  # fmt: skip
    return rounded_result(result, x, add_to, unrounded)
