"""LoRA in plain float64 torch, with each adapter merged into the weight, for checking kernels."""

from collections.abc import Callable
from typing import Any

import torch

from vllm_plugin.ops.lora.adapters import Adapters
from vllm_plugin.ops.matmul.reference import linear
from vllm_plugin.ops.moe.reference import fused_experts


def _merged(weight: torch.Tensor, adapters: Adapters, slot: int) -> torch.Tensor:
    if not 0 <= slot < len(adapters.a[0]):
        return weight.double()
    pairs = zip(adapters.a, adapters.b, strict=True)
    return weight + torch.cat([b[slot].double() @ a[slot].double() for a, b in pairs], -2)


def _by_slot(slots: torch.Tensor, compute: Callable[[int], torch.Tensor]) -> torch.Tensor:
    out = compute(-1)
    for slot in slots.unique().tolist():
        out[slots == slot] = compute(slot)[slots == slot]
    return out


def lora_linear(
    x: torch.Tensor, weight: torch.Tensor, adapters: Adapters, *args: Any, **options: Any
) -> torch.Tensor:
    return _by_slot(
        adapters.slots, lambda slot: linear(x, _merged(weight, adapters, slot), *args, **options)
    )


def add_lora(out: torch.Tensor, x: torch.Tensor, adapters: Adapters) -> torch.Tensor:
    return lora_linear(x, x.new_zeros(out.shape[1], x.shape[1]), adapters, add_to=out)


def experts_with_adapters(
    x: torch.Tensor,
    w13: torch.Tensor,
    w2: torch.Tensor,
    *topk: torch.Tensor,
    adapters: tuple[Adapters, Adapters],
    **options: Any,
) -> torch.Tensor:
    up, down = adapters

    def compute(slot: int) -> torch.Tensor:
        delta = _merged(torch.zeros_like(w13), up, slot)
        if options.get("interleaved") and len(up.b) == 2:
            delta = torch.stack(delta.chunk(2, 1), 2).flatten(1, 2)
        return fused_experts(x, w13 + delta, _merged(w2, down, slot), *topk, **options)

    return _by_slot(up.slots, compute)
