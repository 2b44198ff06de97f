"""An FP8 product whose input is rounded by the kernel that makes it.

A norm or a plain activation sees whole rows, and rounds as the product would. No program of
attention or of a gated product does, so there each block of inputs gets a scale of its own.
"""

import torch

from vllm_plugin.ops.matmul.activation_quant import (
    NO_NORM,
    AnyRows,
    RoundedRows,
    room_to_round_into,
)
from vllm_plugin.ops.matmul.hopper import launch as hopper
from vllm_plugin.ops.matmul.hopper.tiles import FEW_ROWS
from vllm_plugin.ops.matmul.linear import InputNorm
from vllm_plugin.ops.matmul.quantised.launch import Rows, launch_product
from vllm_plugin.ops.matmul.quantised.tiles import LEAST_FP8_TILE, tile_rows
from vllm_plugin.ops.quantised.weights import CHUNK, QuantisedWeight
from vllm_plugin.ops.runtime import Runtime, runtime_for
from vllm_plugin.ops.shapes import ceil_div

_MEMORY_BOUND_ROWS = 64
# A target's own forms of these would be passed over.
_CHAINED_OPS = {"quantised_linear", "quantised_experts", "paged_attention"}


def _rounds(runtime: Runtime, weight: QuantisedWeight) -> bool:
    return weight.fp8_inputs and runtime.limits.fp8


def can_chain(runtime: Runtime, weight: QuantisedWeight) -> bool:
    return _rounds(runtime, weight) and not _CHAINED_OPS & runtime.kernels.keys()


def pays_in_portable_tiles(runtime: Runtime, weight: QuantisedWeight, rows: float) -> bool:
    """The tile that rounds is slower until the rows outgrow one. Only a weight in blocks takes x in
    blocks at no cost."""
    in_blocks = weight.group > 0 and weight.depth % CHUNK == 0
    return _rounds(runtime, weight) and in_blocks and rows > LEAST_FP8_TILE


def group_of_heads(size: int, group: int) -> int | None:
    """The results that share a scale where attention rounds, with `group` heads to a KV head.

    None where a block would be cut among its programs.
    """
    if size % CHUNK == 0:
        return size
    return CHUNK if 2 * size == CHUNK and group % 2 == 0 else None


def takes_rounded(weight: QuantisedWeight, like: AnyRows, activation: str | None = None) -> bool:
    """Whether its product would itself round as many rows as `like` has."""
    runtime = runtime_for("x", like)
    if not can_chain(runtime, weight):
        return False
    if hopper.has_form_for(runtime, like, weight, activation):
        return len(like) > FEW_ROWS
    return tile_rows(len(like), like.dtype, runtime.limits) >= LEAST_FP8_TILE


def wants_blocks(weight: QuantisedWeight, like: AnyRows) -> bool:
    """Whether it gains by taking them with a scale for each block."""
    if weight.depth % CHUNK or not takes_rounded(weight, like):
        return False
    runtime = runtime_for("x", like)
    if hopper.has_form_for(runtime, like, weight, None):
        # Once arithmetic bounds the product, scales in blocks cost more than a kernel that rounds.
        return weight.group > 0 or len(like) <= _MEMORY_BOUND_ROWS
    return pays_in_portable_tiles(runtime, weight, len(like))


def gate_and_round(
    x: AnyRows,
    weight: QuantisedWeight,
    bias: torch.Tensor | None,
    activation: str,
    norm: InputNorm,
) -> RoundedRows | None:
    """For a product that `wants_blocks`. None where a tile wide enough to round would be slow."""
    runtime, count = runtime_for("x", x), len(x)
    if not takes_rounded(weight, x, activation):
        return None
    in_gluon = hopper.has_form_for(runtime, x, weight, activation)
    if in_gluon and hopper.rounding_tile(runtime, count, weight) is None:
        return None
    out = room_to_round_into(x, count, weight.outputs // 2)
    arguments = x, weight, bias, activation, out, False, norm
    if in_gluon:
        hopper.launch_product(runtime, *arguments)
    else:
        launch_product(runtime, Rows(LEAST_FP8_TILE, ceil_div(count, LEAST_FP8_TILE)), *arguments)
    return out


def project_rounded(
    x: RoundedRows,
    weight: QuantisedWeight,
    bias: torch.Tensor | None = None,
    add_to: torch.Tensor | None = None,
    activation: str | None = None,
) -> torch.Tensor:
    runtime, count = runtime_for("x", x), len(x)
    outputs = weight.outputs // (1 if activation is None else 2)
    out = x.codes.new_empty((count, outputs), dtype=x.dtype) if add_to is None else add_to
    arguments = x, weight, bias, activation, out, add_to is not None, NO_NORM
    if hopper.has_form_for(runtime, x, weight, activation):
        hopper.launch_product(runtime, *arguments)
    else:
        size = max(tile_rows(count, x.dtype, runtime.limits), LEAST_FP8_TILE)
        launch_product(runtime, Rows(size, ceil_div(count, size)), *arguments)
    return out
