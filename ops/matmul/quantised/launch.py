"""Launches the portable quantised matmul, after its input's norm or quantisation."""

from typing import NamedTuple

import torch

from vllm_plugin.ops.matmul.activation_quant import (
    Activations,
    QuantisedActivations,
    has_int8_inputs,
    output_tensors,
    quantise_activations,
    quantise_to_int8,
)
from vllm_plugin.ops.matmul.epilogue import Epilogue
from vllm_plugin.ops.matmul.formats.base import QuantisedWeight
from vllm_plugin.ops.matmul.formats.bits import has_packed_ptx
from vllm_plugin.ops.matmul.input_norm import NO_NORM, InputNorm
from vllm_plugin.ops.matmul.quantised.kernel import quantised_matmul_kernel
from vllm_plugin.ops.matmul.quantised.tiles import (
    BLOCK_MS,
    MIN_FP8_BLOCK_M,
    choose_group_m,
    count_splits,
    shape_of,
)
from vllm_plugin.ops.matmul.tuned import tuned_tile
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import ceil_div
from vllm_plugin.ops.wgmma import has_wgmma

_PREFETCH_CHUNKS = 8


class RowTiling(NamedTuple):
    """How x is cut into M tiles: in order, by each top-k id, or by `sort_by_expert`'s lists."""

    block_m: int
    tiles: int
    lists: tuple[torch.Tensor | None, ...] = (None,) * 4  # ids, their map, the order, the records
    ids: int = 1
    experts: int = 1
    top_k: int = 1


def launch_matmul(
    runtime: Runtime,
    tiling: RowTiling,
    x: Activations,
    weight: QuantisedWeight,
    epilogue: Epilogue,
    norm: InputNorm,
    out: Activations,
) -> None:
    """Launch the portable kernel, which writes `out`. A residual must be `out` itself."""
    limits, codes, x_scales, x_scale_chunks = runtime.limits, weight.codes, None, 0
    m, (out, out_scales) = len(x), output_tensors(out)
    shape, quantise = shape_of(weight, x.dtype, weight.group > 0), out_scales is not None
    tile = runtime.tiles.quantised(shape, tiling.block_m, limits, quantise_output=quantise)
    if tile.fp8_inputs and not isinstance(x, QuantisedActivations):
        x, norm = quantise_activations(x, weight.group, norm), NO_NORM
    in_integers = has_int8_inputs(weight, x.dtype) and tile.block_m >= MIN_FP8_BLOCK_M
    if in_integers and isinstance(x, torch.Tensor):
        x, norm = quantise_to_int8(x, norm), NO_NORM
    # Every program would repeat the norm, and before its division it could overflow fp16.
    fuses_norm = tiling.block_m <= BLOCK_MS[0] and x.dtype != torch.float16
    if isinstance(x, torch.Tensor) and norm.weight is not None and not fuses_norm:
        x, norm = norm.apply(x), NO_NORM

    dense = all(entry is None for entry in tiling.lists)
    if dense and not (quantise or in_integers):
        fused = {"norm": norm.weight is not None, "gated": epilogue.activation is not None}
        if tuned := tuned_tile(runtime, x, weight, **fused, hopper=False):
            tile, tiling = tuned, RowTiling(tuned.block_m, ceil_div(m, tuned.block_m))
    if isinstance(x, QuantisedActivations):
        x_scale_chunks, codes = x.chunks_per_scale(weight), codes.view(x.codes.dtype)
        x_scales, x = x.scales, x.codes
    group_m = choose_group_m(tiling.tiles) if dense else 1
    n_tiles = ceil_div(shape.n, tile.block_n)
    programs = ceil_div(tiling.tiles, group_m) * group_m * n_tiles
    splits = 1
    if programs <= len(weight.semaphores) and not runtime.invariant:
        splits = count_splits(programs, weight.k, tile, limits)
    scratch = programs * splits * (tile.block_n + 1) * tile.block_m if splits > 1 else 1
    limit = {} if tile.max_registers is None else {"maxnreg": tile.max_registers}
    quantised_matmul_kernel[(programs, splits)](
        x, x_scales, codes, weight.scales, weight.zeros, weight.row_scales,
        epilogue.bias, norm.weight, out, out_scales, *tiling.lists,
        out.new_empty(scratch, dtype=torch.float32), weight.semaphores,
        m, group_m, x.stride(0), out.stride(0), norm.eps,
        FORMAT=weight.format, N=out.shape[1], K=weight.k, ROW_WORDS=codes.shape[-1],
        GROUP=weight.group, GROUPS=weight.scales.shape[-1], SCALE_ROWS=weight.scale_rows,
        X_SCALE_CHUNKS=x_scale_chunks, IDS=tiling.ids, EXPERTS=tiling.experts, TOP_K=tiling.top_k,
        NORM_OFFSET=norm.offset, ACTIVATION=epilogue.activation, ADD=epilogue.residual is not None,
        BLOCK_M=tile.block_m, BLOCK_N=tile.block_n,
        PREFETCH=_PREFETCH_CHUNKS if dense and tile.warps == 4 else 0,
        PACKED_PTX=has_packed_ptx(limits), WGMMA=has_wgmma(limits),
        num_warps=tile.warps, num_stages=tile.stages, **limit, **runtime.launch_options,
    )  # fmt: skip
