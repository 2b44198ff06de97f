"""An FP8 product whose input is rounded by the kernel that makes it: attention, or a gated product.

No program of those sees a whole row, so each 128 inputs get a scale of their own.
"""

import torch

from vllm_plugin.ops.products.linear import InputNorm
from vllm_plugin.ops.quantised.hopper import launch as hopper
from vllm_plugin.ops.quantised.hopper.tiles import FEW_ROWS
from vllm_plugin.ops.quantised.inputs import RoundedRows
from vllm_plugin.ops.quantised.launch import Rows, launch_product
from vllm_plugin.ops.quantised.tiles import LEAST_FP8_TILE, tile_rows
from vllm_plugin.ops.quantised.weights import CHUNK, QuantisedWeight
from vllm_plugin.ops.runtime import Runtime, runtime_for
from vllm_plugin.ops.shapes import FP8, ceil_div

_TALLEST_TILE = 256
_MEMORY_BOUND_ROWS = 64
# A target's own forms of these would be passed over.
_CHAINED_OPS = {"quantised_linear", "paged_attention"}


def _rounds(runtime: Runtime, weight: QuantisedWeight) -> bool:
    return weight.fp8_inputs and runtime.limits.fp8


def pays_in_portable_tiles(runtime: Runtime, weight: QuantisedWeight, rows: float) -> bool:
    """The tile that rounds is slower until the rows outgrow one. Only a weight in blocks takes x in
    blocks at no cost."""
    in_blocks = weight.group > 0 and weight.depth % CHUNK == 0
    return _rounds(runtime, weight) and in_blocks and rows > LEAST_FP8_TILE


def room_to_round_into(like: torch.Tensor, rows: int, depth: int) -> RoundedRows:
    codes = like.new_empty((ceil_div(rows, _TALLEST_TILE) * _TALLEST_TILE, depth), dtype=FP8)
    scales = like.new_empty((rows, depth // CHUNK), dtype=torch.float32)
    return RoundedRows(codes, scales, like.dtype)


def wants_rounded(weight: QuantisedWeight, like: torch.Tensor) -> bool:
    """Whether its product takes rounded rows, for as many as `like` has."""
    runtime = runtime_for("x", like)
    if (
        not _rounds(runtime, weight)
        or weight.depth % CHUNK
        or _CHAINED_OPS & runtime.kernels.keys()
    ):
        return False
    if hopper.has_form_for(runtime, like, weight, None):
        # Once arithmetic bounds the product, scales in blocks cost more than a kernel that rounds.
        return len(like) > FEW_ROWS and (weight.group > 0 or len(like) <= _MEMORY_BOUND_ROWS)
    size = tile_rows(len(like), like.dtype, runtime.limits)
    return size >= LEAST_FP8_TILE and pays_in_portable_tiles(runtime, weight, len(like))


def gate_and_round(
    x: torch.Tensor,
    weight: QuantisedWeight,
    bias: torch.Tensor | None,
    activation: str,
    norm: InputNorm,
) -> RoundedRows | None:
    """For a product that `wants_rounded`. None where a tile wide enough to round would be slow."""
    runtime, count = runtime_for("x", x), len(x)
    if not _rounds(runtime, weight):
        return None
    in_gluon = hopper.has_form_for(runtime, x, weight, activation)
    if in_gluon and hopper.rounding_tile(runtime, count, weight) is None:
        return None
    if not in_gluon and tile_rows(count, x.dtype, runtime.limits) < LEAST_FP8_TILE:
        return None
    out = room_to_round_into(x, count, weight.outputs // 2)
    arguments = x, weight, bias, activation, out, False, norm
    if in_gluon:
        return out if hopper.try_launch(runtime, *arguments) else None
    launch_product(runtime, Rows(LEAST_FP8_TILE, ceil_div(count, LEAST_FP8_TILE)), *arguments)
    return out


def project_rounded(
    x: RoundedRows,
    weight: QuantisedWeight,
    bias: torch.Tensor | None = None,
    add_to: torch.Tensor | None = None,
) -> torch.Tensor:
    runtime, count = runtime_for("x", x.codes), len(x)
    out = x.codes.new_empty((count, weight.outputs), dtype=x.dtype) if add_to is None else add_to
    arguments = x, weight, bias, None, out, add_to is not None, InputNorm()
    if not (
        hopper.has_form_for(runtime, x, weight, None) and hopper.try_launch(runtime, *arguments)
    ):
        size = max(tile_rows(count, x.dtype, runtime.limits), LEAST_FP8_TILE)
        launch_product(runtime, Rows(size, ceil_div(count, size)), *arguments)
    return out
