"""A made-up adapter for half of a batch's tokens, for checking fused layers and precompiling."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from vllm.lora.layers import BaseLayerWithLoRA, FusedMoEWithLoRA


def lora_layers(module: nn.Module) -> list[Any]:
    return [each for each in module.modules() if isinstance(each, BaseLayerWithLoRA)]


@contextlib.contextmanager
def adapter_selected(model: nn.Module, tokens: int, slot: int) -> Iterator[None]:
    """Give every other token the adapter in this slot. Afterwards, no token has one."""
    tables = {
        layer.punica_wrapper for layer in lora_layers(model) if "punica_wrapper" in vars(layer)
    }
    slots = np.where(np.arange(tokens) % 2, -1, slot)
    try:
        for table in tables:
            table.set_slots(slots, slots)
        yield
    finally:
        for table in tables:
            table.set_slots([], [])


def _stacks(layer: Any) -> tuple[torch.Tensor, ...]:
    if isinstance(layer, FusedMoEWithLoRA):
        w13 = *layer.w13_lora_a_stacked, *layer.w13_lora_b_stacked
        return *w13, *layer.w2_lora_a_stacked, *layer.w2_lora_b_stacked
    return *layer.lora_a_stacked, *layer.lora_b_stacked


@contextlib.contextmanager
def adapter_filled(
    layer: nn.Module, slot: int, arbitrary: Callable[[torch.Tensor], torch.Tensor]
) -> Iterator[None]:
    """Lend a decoder layer's slot to an adapter whose output is half the size of its input."""
    matrices = [stack[slot] for each in lora_layers(layer) for stack in _stacks(each)]
    kept = [matrix.clone() for matrix in matrices]
    try:
        for index, matrix in enumerate(matrices):  # No two are alike, so a mix-up shows.
            matrix.copy_(arbitrary(matrix).roll(index) * matrix.shape[-1] ** -0.5)
        yield
    finally:
        for matrix, values in zip(matrices, kept, strict=True):
            matrix.copy_(values)
