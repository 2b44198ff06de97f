"""Adapters for checking and timing kernels."""

from collections.abc import Sequence
from typing import Any

import torch

from vllm_plugin.ops.lora.adapters import Adapters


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
