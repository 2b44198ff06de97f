"""When the Gluon kernels can stand in for the portable one, and their launches."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from vllm_plugin.ops import interpreter
from vllm_plugin.ops.gluon_fallback import triton_is_supported
from vllm_plugin.ops.matmul.activation_quant import (
    NO_NORM,
    AnyRows,
    RoundedRows,
    as_written,
    round_inputs,
)
from vllm_plugin.ops.matmul.hopper import tiles
from vllm_plugin.ops.matmul.linear import InputNorm
from vllm_plugin.ops.norm.kernels import rms_norm
from vllm_plugin.ops.quantised.weights import CHUNK, QuantisedWeight
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import FP8, ceil_div


class Layer(NamedTuple):
    """What a kernel is compiled for."""

    kind: str
    outputs: int  # after the gate
    depth: int
    group: int
    groups: int
    scale_rows: int
    activation: str | None
    add: bool
    x_span: int = 0  # `RoundedRows.chunks_in_a_scale`


def _normed(x: torch.Tensor, norm: InputNorm) -> torch.Tensor:
    if norm.weight is None:
        return x
    return rms_norm(x, norm.weight, norm.eps, weight_offset=norm.offset)


def _launch_few_rows(
    runtime: Runtime,
    layer: Layer,
    x: torch.Tensor,
    weight: QuantisedWeight,
    bias: torch.Tensor | None,
    norm: InputNorm,
    out: torch.Tensor,
) -> None:
    from vllm_plugin.ops.matmul.hopper.small_m import quantised_few_rows_kernel

    tile = tiles.few_rows_tile(weight.kind, len(x) == 1, weight.outputs, weight.depth)
    if not tile.staged:
        x, norm = _normed(x, norm), NO_NORM
    quantised_few_rows_kernel[(ceil_div(weight.outputs, tile.columns),)](
        x, weight.codes, weight.scales, weight.zeros, bias, norm.weight, out,
        len(x), x.stride(0), out.stride(0), norm.eps, norm.offset, layer, tile,
        num_warps=tile.warps, maxnreg=tile.registers, **runtime.launch_options,
    )  # fmt: skip


def rounding_tile(
    runtime: Runtime, rows: int, weight: QuantisedWeight
) -> tiles.ManyRowsTile | None:
    sizes = rows, weight.outputs, weight.depth, runtime.limits.multiprocessors
    return tiles.rounding_tile(weight.group > 0, *sizes)


def _launch_many_rows(
    runtime: Runtime,
    layer: Layer,
    x: AnyRows,
    weight: QuantisedWeight,
    bias: torch.Tensor | None,
    norm: InputNorm,
    out: AnyRows,
) -> None:
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    from vllm_plugin.ops.matmul.hopper.persistent import quantised_many_rows_kernel

    rows, depth, room = len(x), weight.depth, runtime.limits.multiprocessors
    out, out_scales = as_written(out)
    tile = None if out_scales is None else rounding_tile(runtime, rows, weight)
    if tile is None:
        assert out_scales is None, "the caller asks for a tile before it asks for rounding"
        tile = tiles.many_rows_tile(
            weight.kind, layer.x_span > 0, rows, weight.outputs, depth, room
        )
    down, across = tile.grid(rows, weight.outputs)
    more: torch.Tensor | None
    if isinstance(x, RoundedRows):
        more, x, codes, words = x.scales, x.codes, weight.codes.view(FP8), tile.depth
    else:
        x, more, codes, words = _normed(x, norm), weight.zeros, weight.codes, CHUNK // 4
    size, stride = x.element_size(), codes.shape[1]
    x_desc = TensorDescriptor.from_tensor(
        x, [tile.rows, tile.depth], NVMMASharedLayout(128, 8 * size, rank=2)
    )
    # In 16 rows of a gated tile, 8 gates come before their partners.
    sixteens, eights = (16, 8) if layer.activation is None else (8, layer.outputs)
    weight_desc = TensorDescriptor(
        codes,
        [weight.outputs // 16, 2, 8, stride],
        [sixteens * stride, eights * stride, stride, 1],
        [tile.columns // 16, 2, 8, words],
        NVMMASharedLayout(min(128, words * size), 8 * size, rank=4),
    )
    pieces = down * across * tile.x_tiles * tile.weight_tiles
    splits = tiles.count_splits(tile, down * across, depth, room)
    if pieces * ceil_div(tile.rows, 64) > len(weight.arrivals):
        splits = 1
    units = down * across * splits
    scratch = pieces * splits * tile.rows * tile.columns if splits > 1 else 1
    quantised_many_rows_kernel[(min(units, room * tile.resident),)](
        x_desc, weight_desc, weight.scales, more, bias, out, out_scales,
        out.new_empty(scratch, dtype=torch.float32), weight.arrivals,
        rows, out.stride(0), splits, units, layer, tile,
        num_warps=4, maxnreg=tile.registers, **runtime.launch_options,
    )  # fmt: skip


def has_form_for(
    runtime: Runtime, x: AnyRows, weight: QuantisedWeight, activation: str | None
) -> bool:
    limits, few = runtime.limits, len(x) <= tiles.FEW_ROWS
    if limits.arch != "sm_90" or not limits.tma or interpreter.is_on():
        return False
    if weight.kind == "mxfp4" or x.dtype.itemsize != 2 or not triton_is_supported():
        return False
    if few:
        return weight.depth % CHUNK == 0
    if weight.outputs % 16:
        return False
    if weight.kind == "int4" and isinstance(x, torch.Tensor):  # TMA copies 16 bytes at a time.
        return (x.data_ptr() | 2 * x.stride(0) | 2 * weight.depth) % 16 == 0
    in_blocks = weight.scale_rows == CHUNK and not (activation and weight.outputs % (2 * CHUNK))
    return weight.fp8_inputs and limits.fp8 and (in_blocks or not weight.group)


def launch_product(
    runtime: Runtime,
    x: AnyRows,
    weight: QuantisedWeight,
    bias: torch.Tensor | None,
    activation: str | None,
    out: AnyRows,
    add: bool,
    norm: InputNorm,
) -> None:
    """Launches the Gluon kernel for a product that `has_form_for` has accepted."""
    scales = weight.group, weight.scales.shape[1], weight.scale_rows
    few, outputs = len(x) <= tiles.FEW_ROWS, weight.outputs // (1 if activation is None else 2)
    if weight.kind == "fp8" and not (few or isinstance(x, RoundedRows)):
        x = round_inputs(x, weight.group, norm)
    x_span = x.chunks_in_a_scale(weight) if isinstance(x, RoundedRows) else 0
    layer = Layer(weight.kind, outputs, weight.depth, *scales, activation, add, x_span)
    launch: Callable[..., None] = _launch_few_rows if few else _launch_many_rows
    launch(runtime, layer, x, weight, bias, norm, out)
