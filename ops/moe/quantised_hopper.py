"""Quantised experts on Hopper's Gluon kernels: when those apply, and their launches."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from vllm_plugin.ops.matmul.activation_quant import (
    Activations,
    QuantisedActivations,
    empty_quantised,
)
from vllm_plugin.ops.matmul.epilogue import Epilogue
from vllm_plugin.ops.matmul.formats.base import CHUNK, QuantisedWeight
from vllm_plugin.ops.matmul.hopper import launch as hopper
from vllm_plugin.ops.matmul.hopper.expert_tiles import MAX_SUMMED_IDS
from vllm_plugin.ops.matmul.hopper.tiles import SMALL_M
from vllm_plugin.ops.matmul.quantised.tiles import shape_of
from vllm_plugin.ops.moe.gather import gather_by_expert
from vllm_plugin.ops.runtime import Runtime


class Projection(NamedTuple):
    """One of the experts' two matmuls."""

    weight: QuantisedWeight
    epilogue: Epilogue


def choose_block_m(
    runtime: Runtime, x: Activations, weights: tuple[QuantisedWeight, ...], top_k: int, ids: int
) -> int | None:
    """Choose BLOCK_M for w13 and any weight after it, or None for the portable kernel."""
    w13 = weights[0]
    for weight in weights:
        if weight.format != w13.format or not hopper.reads(runtime, weight, x.dtype):
            return None
        if weight.scales.numel() >= 1 << 31:  # Their offsets have 32 bits.
            return None
    shape = shape_of(w13, x.dtype, w13.group > 0)
    block_m = runtime.tiles.hopper_experts_block_m(shape, len(x), top_k, ids, runtime.limits)
    if block_m > SMALL_M:
        fit = (hopper.fits_persistent(runtime, each, not at) for at, each in enumerate(weights))
        return block_m if all(fit) else None
    # Only four-bit rows are padded to whole chunks.
    is_ragged = w13.format.bits == 8 and any(weight.k % CHUNK for weight in weights)
    if is_ragged or isinstance(x, QuantisedActivations):
        return None
    return block_m if top_k <= MAX_SUMMED_IDS else SMALL_M


def _tiles(
    runtime: Runtime, x: Activations, up: Projection, down: Projection, block_m: int, top_k: int
) -> list[Any]:
    shapes = (shape_of(each.weight, x.dtype, each.weight.group > 0) for each in (up, down))
    return [
        runtime.tiles.hopper_experts(shape, block_m, top_k, runtime.limits, gated=gated)
        for shape, gated in zip(shapes, (True, False), strict=True)
    ]


def launch_unsorted(
    runtime: Runtime,
    x: torch.Tensor,
    up: Projection,
    down: Projection,
    rows: hopper.ExpertRows,
    topk_weights: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """Read an expert's weights for each top-k id. The second kernel takes the weighted sum too."""
    up_tile, down_tile = _tiles(runtime, x, up, down, 1, rows.top_k)
    gated = x.new_empty((rows.tiles, down.weight.k))
    hopper.launch_small_m(runtime, up_tile, x, *up, gated, rows)
    by_token = rows._replace(tiles=len(x), topk_weights=topk_weights)
    hopper.launch_small_m(runtime, down_tile, gated, *down, out, by_token)


def launch_sorted(
    runtime: Runtime,
    x: Activations,
    up: Projection,
    down: Projection,
    rows: hopper.ExpertRows,
    block_m: int,
    results: torch.Tensor,
) -> None:
    """Multiply `sort_by_expert`'s tiles, and write a row of `results` for each top-k index."""
    up_tile, down_tile = _tiles(runtime, x, up, down, block_m, rows.top_k)
    w13, w2, size = up.weight, down.weight, (len(results), down.weight.k)
    if block_m <= SMALL_M:
        assert isinstance(x, torch.Tensor)
        hopper.launch_small_m(runtime, up_tile, x, *up, plain := x.new_empty(size), rows)
        hopper.launch_small_m(runtime, down_tile, plain, *down, results, rows)
        return
    assert rows.order is not None
    assert rows.records is not None
    x = hopper.persistent_input(x, w13)
    x, records = gather_by_expert(runtime, x, rows.order, rows.records, rows.top_k)
    if isinstance(x, QuantisedActivations) and w13.int8_inputs:  # Its bytes come back as FP8.
        x = replace(x, codes=x.codes.view(torch.int8))
    rows = rows._replace(records=records)
    quantises = up_tile.wide and w2.group > 0 and w2.k % CHUNK == 0
    gated: Activations = empty_quantised(x, *size) if quantises else results.new_empty(size)
    hopper.launch_persistent(runtime, up_tile, x, *up, gated, rows._replace(order=None))
    gated = hopper.persistent_input(gated, w2)
    hopper.launch_persistent(runtime, down_tile, gated, *down, results, rows)
