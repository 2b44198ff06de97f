"""Moving weights next to one another in memory, so that one kernel reads them all.

vLLM's parameters become views of the joined tensor, and so a reload still reaches it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from vllm_plugin.ops.matmul.formats.base import QuantisedWeight
from vllm_plugin.targets.accelerator import accelerator_of


def _is_alias(one: torch.Tensor, other: torch.Tensor) -> bool:
    shares_memory = one.untyped_storage() is other.untyped_storage()
    return shares_memory and bool(one.storage_offset() == other.storage_offset())


@torch.inference_mode(False)
@torch.no_grad()
def join(tensors: Sequence[torch.Tensor], owners: Sequence[nn.Module], rows: int = 0) -> Any:
    """Concatenate tensors, or ones that lack the first dimension, and pad with zeros to `rows`."""
    first = tensors[0]
    sizes = [len(each) if each.ndim == first.ndim else 1 for each in tensors]
    joined = first.new_zeros((max(rows, sum(sizes)), *first.shape[1:]))
    parameters = [each for owner in owners for each in owner.parameters(recurse=False)]
    for tensor, part in zip(tensors, joined[: sum(sizes)].split_with_sizes(sizes), strict=True):
        view = part.view(tensor.shape).copy_(tensor.detach())
        for alias in tensor, *[each for each in parameters if _is_alias(each, tensor)]:
            alias.data = view
    if not first.is_meta:  # The freed blocks are too small for the next layer's joined ones.
        accelerator_of(first.device).empty_cache()
    return joined


def _tensors(weight: Any) -> dict[str, torch.Tensor]:
    return weight.tensors() if isinstance(weight, QuantisedWeight) else {"weight": weight}


def _layout(weight: Any) -> Any:
    shapes = {name: (each.shape[-2:], each.dtype) for name, each in _tensors(weight).items()}
    if isinstance(weight, QuantisedWeight):
        return shapes, weight.format, weight.k, weight.group, weight.fp8_inputs, weight.int8_inputs
    return shapes


def is_like_an_expert(matrix: Any, experts: Any) -> bool:
    """Tell whether a weight, plain or quantised, is stored as each one of a stack is."""
    return bool(_layout(matrix) == _layout(experts))


def append_expert(experts: Any, matrix: Any, owners: Sequence[nn.Module]) -> Any:
    """Return the stack with `matrix` as its last expert."""
    last = _tensors(matrix)
    joined = {name: join([each, last[name]], owners) for name, each in _tensors(experts).items()}
    return replace(experts, **joined) if isinstance(experts, QuantisedWeight) else joined["weight"]
