"""Adapters for checking and timing kernels, and the conformance checks that use them."""

from collections.abc import Sequence
from typing import Any

import torch

from vllm_plugin.ops.lora import reference
from vllm_plugin.ops.lora.adapters import Adapters
from vllm_plugin.ops.lora.linear import add_lora, lora_linear
from vllm_plugin.ops.moe.fused import fused_experts
from vllm_plugin.ops.samples import assert_experts_close, assert_matmul_close, make_experts
from vllm_plugin.ops.shapes import ExpertsShape


def make_adapters(
    x: torch.Tensor,
    widths: Sequence[int],
    k: int,
    *,
    rank: int = 16,
    slots: int = 3,
    experts: tuple[int, ...] = (),
) -> Adapters:
    """Make adapters that matter to a result. The tokens of x take them, or none, in turn."""

    def randn(*size: int, std: float) -> torch.Tensor:
        return x.new_empty((slots, *experts, *size)).normal_(0, std)

    a = [randn(rank, k, std=k**-0.5) for _ in widths]
    b = [randn(width, rank, std=rank**-0.5 / 2) for width in widths]
    in_turn = torch.arange(len(x), device=x.device, dtype=torch.int32) % (slots + 1)
    return Adapters(a, b, slots - 1 - in_turn)


def make_expert_adapters(
    x: torch.Tensor, w2: torch.Tensor, widths: Sequence[int], **options: Any
) -> tuple[Adapters, Adapters]:
    """Make the `adapters` of `fused_experts`. `widths` are the parts of w13."""
    experts, hidden, intermediate = w2.shape
    up = make_adapters(x, widths, hidden, experts=(experts,), **options)
    down = make_adapters(x, [hidden], intermediate, experts=(experts,), **options)
    return up, down._replace(slots=up.slots)


def check_linear(device: torch.device, dtype: torch.dtype) -> None:
    """Check a real model's sizes, where a table has tiles."""
    k = 2048 if device.type == "cuda" else 96

    def randn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device).to(dtype)

    weight, norm_weight = randn(2 * k, k) * k**-0.5, randn(k)
    for rows in 1, 7, 20, 64, 100:
        x = randn(rows, k)
        variants: list[tuple[list[int], dict[str, Any]]] = [
            ([k, k // 2, k // 2], {"norm_weight": norm_weight, "bias": randn(2 * k)}),
            ([k, k], {"norm_weight": norm_weight, "activation": "silu"}),
            ([2 * k], {"add_to": randn(rows, 2 * k)}),
        ]
        for widths, options in variants:
            adapters = make_adapters(x, widths, k)
            expected = reference.lora_linear(x, weight, adapters, **options)
            out = lora_linear(x, weight, adapters, **options)
            assert_matmul_close(out, expected, gated="activation" in options)


def check_add(device: torch.device, dtype: torch.dtype) -> None:
    for rows, rank in (1, 8), (9, 16), (100, 64):
        x, out = (torch.randn(rows, size, device=device).to(dtype) for size in (1100, 200))
        adapters = make_adapters(x, [120, 80], 1100, rank=rank)
        expected = reference.add_lora(out, x, adapters)
        assert_matmul_close(add_lora(out, x, adapters), expected, gated=False)


def check_experts(device: torch.device, dtype: torch.dtype) -> None:
    for tokens, widths in (1, [80, 80]), (9, [160]), (150, [80, 80]):
        inputs = make_experts(ExpertsShape(4, 160, 80, 2, dtype), tokens, device)
        adapters = make_expert_adapters(inputs[0], inputs[2], widths)
        expected = reference.experts_with_adapters(*inputs, adapters=adapters)
        assert_experts_close(fused_experts(*inputs, adapters=adapters), expected)
