"""LoRA's formulas in plain torch, unrounded."""

from collections.abc import Iterator, Sequence

import torch

from vllm_plugin.ops.lora.adapters import Adapters
from vllm_plugin.ops.matmul.formats.base import QuantisedWeight
from vllm_plugin.ops.matmul.reference import epilogue, linear, normed_input
from vllm_plugin.ops.precision import wide_dtype, widen


def _tokens_by_slot(slots: torch.Tensor, count: int) -> Iterator[tuple[int, torch.Tensor]]:
    for slot in sorted(set(slots.tolist()) & set(range(count))):
        yield slot, (slots == slot).nonzero()[:, 0]


def shrink(x: torch.Tensor, a: Sequence[torch.Tensor], slots: torch.Tensor) -> torch.Tensor:
    """Return x @ A.T of each token's adapter as [tokens, parts * rank], or zeros for none."""
    shrunk = x.new_zeros((len(x), len(a) * a[0].shape[1]), dtype=wide_dtype())
    for slot, tokens in _tokens_by_slot(slots, len(a[0])):
        shrunk[tokens] = linear(x[tokens], torch.cat([part[slot] for part in a]))
    return shrunk


def expand(shrunk: torch.Tensor, b: Sequence[torch.Tensor], slots: torch.Tensor) -> torch.Tensor:
    """Return each part of `shrunk` times B.T of the token's adapter, or zeros for none."""
    out = shrunk.new_zeros((len(shrunk), sum(part.shape[1] for part in b)), dtype=wide_dtype())
    for slot, tokens in _tokens_by_slot(slots, len(b[0])):
        pairs = zip(shrunk[tokens].tensor_split(len(b), dim=1), b, strict=True)
        out[tokens] = torch.cat([linear(ranks, part[slot]) for ranks, part in pairs], 1)
    return out


def update(x: torch.Tensor, adapters: Adapters) -> torch.Tensor:
    """Return what each token's adapter adds to a matmul's result."""
    return expand(shrink(x, adapters.a, adapters.slots), adapters.b, adapters.slots)


def add_lora(out: torch.Tensor, x: torch.Tensor, adapters: Adapters) -> torch.Tensor:
    return widen(out) + update(x, adapters)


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
) -> torch.Tensor:
    x = normed_input(x, norm_weight, eps, norm_offset)
    return epilogue(linear(x, weight) + update(x, adapters), bias, activation, add_to)
