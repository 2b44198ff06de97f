"""One quantised product: its tile, its input's rounding or norm, and its launch."""

from typing import NamedTuple

import torch

from vllm_plugin.ops.matmul.activation_quant import (
    NO_NORM,
    AnyRows,
    RoundedRows,
    as_written,
    round_inputs,
)
from vllm_plugin.ops.matmul.linear import InputNorm
from vllm_plugin.ops.matmul.quantised.kernel import quantised_product_kernel
from vllm_plugin.ops.matmul.quantised.tiles import TILE_ROWS, choose_tile, count_band, count_splits
from vllm_plugin.ops.matmul.quantised.unpack import can_pair
from vllm_plugin.ops.norm.kernels import rms_norm
from vllm_plugin.ops.quantised.weights import QuantisedWeight
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import FP8, ceil_div

_PREFETCH_CHUNKS = 8


class Rows(NamedTuple):
    """How x is cut into tiles: in order, by each pick's id, or by `group_picks_kernel`'s lists."""

    size: int
    tiles: int
    lists: tuple[torch.Tensor | None, ...] = (None,) * 4  # ids, their map, the order, the records
    ids: int = 1
    experts: int = 1
    top_k: int = 1


def launch_product(
    runtime: Runtime,
    rows: Rows,
    x: AnyRows,
    weight: QuantisedWeight,
    bias: torch.Tensor | None,
    activation: str | None,
    out: AnyRows,
    add: bool = False,
    norm: InputNorm = NO_NORM,
) -> None:
    limits, codes, x_scales, x_span = runtime.limits, weight.codes, None, 0
    count, (out, out_scales) = len(x), as_written(out)
    rounds = out_scales is not None
    tile = choose_tile(weight.kind, weight.fp8_inputs, rows.size, x.dtype, limits, rounds)
    if tile.fp8_inputs and not isinstance(x, RoundedRows):
        x, norm = round_inputs(x, weight.group, norm), NO_NORM
    if isinstance(x, RoundedRows):
        x_span, x_scales, x, codes = x.chunks_in_a_scale(weight), x.scales, x.codes, codes.view(FP8)
    elif norm.weight is not None and (rows.size > TILE_ROWS[0] or x.dtype == torch.float16):
        # Every program would repeat it, and before its division it could overflow fp16.
        x, norm = rms_norm(x, norm.weight, norm.eps, weight_offset=norm.offset), NO_NORM

    dense = all(entry is None for entry in rows.lists)
    band = count_band(rows.tiles) if dense else 1
    parts = ceil_div(weight.outputs, tile.columns)
    programs = ceil_div(rows.tiles, band) * band * parts
    splits = 1
    if programs <= len(weight.arrivals):
        splits = count_splits(programs, weight.depth, tile, limits)
    scratch = programs * splits * (tile.columns + 1) * tile.rows if splits > 1 else 1
    limit = {} if tile.max_registers is None else {"maxnreg": tile.max_registers}
    quantised_product_kernel[(programs, splits)](
        x, x_scales, codes, weight.scales, weight.zeros, bias, norm.weight, out, out_scales,
        *rows.lists, out.new_empty(scratch, dtype=torch.float32), weight.arrivals,
        count, band, x.stride(0), out.stride(0), norm.eps,
        KIND=weight.kind, OUTPUTS=out.shape[1], DEPTH=weight.depth,
        GROUP=weight.group, GROUPS=weight.scales.shape[-1], SCALE_ROWS=weight.scale_rows,
        X_SPAN=x_span, IDS=rows.ids, EXPERTS=rows.experts, TOP_K=rows.top_k,
        NORM_OFFSET=norm.offset, ACTIVATION=activation, ADD=add,
        ROWS=tile.rows, COLUMNS=tile.columns,
        PREFETCH=_PREFETCH_CHUNKS if dense and tile.warps == 4 else 0,
        PAIRED=can_pair(limits),
        num_warps=tile.warps, num_stages=tile.stages, **limit, **runtime.launch_options,
    )  # fmt: skip
