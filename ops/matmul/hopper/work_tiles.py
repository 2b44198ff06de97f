"""The work of the many-rows kernel: a unit is a program's tile over one part of the depth."""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_plugin.ops.fp8 import scale_to_fit, to_codes
from vllm_plugin.ops.matmul.hopper.tiles import SPLIT_AREA
from vllm_plugin.ops.matmul.quantised.steps import apply_gate, weight_rows

_SPLIT_AREA = gl.constexpr(SPLIT_AREA)
_BAND = gl.constexpr(8)  # tiles of x that cross the weight together, so that both stay in L2


class Work(NamedTuple):
    rows: Any
    splits: Any
    units: Any


class Results(NamedTuple):
    out_ptr: Any
    out_stride: Any
    out_scales_ptr: Any
    parts_ptr: Any
    arrivals_ptr: Any


@gluon.jit
def rows_of(index, L: gl.constexpr):
    return weight_rows(index, L.outputs, gl.constexpr(L.activation))


@gluon.jit
def place_of(unit, work, L: gl.constexpr, T: gl.constexpr):
    """Its first row of x, its first of the weight as `rows_of` counts, and its turns."""
    HEIGHT: gl.constexpr = L.outputs if L.activation is None else 2 * L.outputs
    COLUMNS: gl.constexpr = T.columns * T.weight_tiles
    ROWS: gl.constexpr = T.rows * T.x_tiles
    IN_BAND: gl.constexpr = (HEIGHT + COLUMNS - 1) // COLUMNS * _BAND
    TURNS: gl.constexpr = (L.depth + T.depth - 1) // T.depth
    tile, split = unit // work.splits, unit % work.splits
    top, tile = tile // IN_BAND * _BAND, tile % IN_BAND
    band = gl.minimum((work.rows + ROWS - 1) // ROWS - top, _BAND)
    first, last = split * TURNS // work.splits, (split + 1) * TURNS // work.splits
    return (top + tile % band) * ROWS, tile // band * COLUMNS, first, last


@gluon.jit
def _join_splits(total, results, tile, split, splits):
    """The last group to arrive adds all parts, in their own order, so the bits never vary."""
    SIZE: gl.constexpr = 64 * total.shape[1]
    down = gl.arange(0, 64, gl.SliceLayout(1, total.type.layout))[:, None]
    across = gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))[None, :]
    # A warp's registers lie side by side.
    ptrs = results.parts_ptr + tile * splits * SIZE + (down * 8 + across // 8 * 512 + across % 8)
    gl.store(ptrs + split * SIZE, total)
    tl.debug_barrier()  # One thread announces the stores of all.
    is_last = gl.atomic_add(results.arrivals_ptr + tile, 1, sem="acq_rel") == splits - 1
    if is_last:
        gl.store(results.arrivals_ptr + tile, 0)
        total = gl.load(ptrs, cache_modifier=".cg") + gl.load(ptrs + SIZE, cache_modifier=".cg")
        for other in range(2, splits):
            total += gl.load(ptrs + other * SIZE, cache_modifier=".cg")
    return total, is_last


@gluon.jit
def _add_bias_and_gate(total, column, bias_ptr, L: gl.constexpr):
    """`total` is [rows of the weight, rows of x]."""
    if bias_ptr is not None:
        index = column + gl.arange(0, total.shape[0], gl.SliceLayout(1, total.type.layout))
        total += gl.load(bias_ptr + rows_of(index, L)).to(gl.float32)[:, None]
    if L.activation is not None:
        total = apply_gate(total, gl.constexpr(L.activation))
    return total


@gluon.jit
def _store(total, first_row, column, work, results, L: gl.constexpr):
    if L.activation is not None:
        column //= 2
    RUN: gl.constexpr = 8 if results.out_scales_ptr is None else 16
    THREADS: gl.constexpr = total.shape[0] // RUN
    RUNS: gl.constexpr = gl.BlockedLayout([RUN, 1], [THREADS, 32 // THREADS], [1, 4], [0, 1])
    output = column + gl.arange(0, total.shape[0], gl.SliceLayout(1, RUNS))[:, None]
    row = first_row + gl.arange(0, total.shape[1], gl.SliceLayout(0, RUNS))[None, :]
    ptrs = results.out_ptr + row.to(gl.int64) * results.out_stride + output
    exists = (row < work.rows) & (output < L.outputs)
    if L.add:
        total += gl.convert_layout(gl.load(ptrs, exists), total.type.layout).to(gl.float32)
    gl.store(ptrs, gl.convert_layout(total.to(ptrs.dtype.element_ty), RUNS), exists)


@gluon.jit
def finish(
    total, unit, piece, row, column, work, results, bias_ptr, L: gl.constexpr, T: gl.constexpr
):
    """For one of a unit's pieces, each the result of 64 rows of the matrix unit's left operand."""
    PIECES: gl.constexpr = T.x_tiles * T.weight_tiles * (T.rows // 64 if L.kind == "fp8" else 1)
    is_last = work.splits == 1
    if T.rows * T.columns <= _SPLIT_AREA and not T.wide and work.splits > 1:
        tile = unit // work.splits * PIECES + piece
        total, is_last = _join_splits(total, results, tile, unit % work.splits, work.splits)
    if is_last:
        result = gl.permute(total, [1, 0]) if L.kind == "fp8" else total
        _store(_add_bias_and_gate(result, column, bias_ptr, L), row, column, work, results, L)


@gluon.jit
def round_and_finish(totals, row, column, work, results, bias_ptr, L: gl.constexpr):
    """For two pieces side by side, whose gates give one block of each row."""
    left = _add_bias_and_gate(gl.permute(totals[0], [1, 0]), column, bias_ptr, L)
    right = _add_bias_and_gate(gl.permute(totals[1], [1, 0]), column + 128, bias_ptr, L)
    scale = scale_to_fit(gl.max(gl.maximum(gl.abs(left), gl.abs(right)), 0))
    rows = row + gl.arange(0, 64, scale.type.layout)
    scale_ptrs = results.out_scales_ptr + rows * (L.outputs // 128) + column // 256
    gl.store(scale_ptrs, scale, rows < work.rows)
    _store(to_codes(left, scale[None, :]), row, column, work, results, L)
    _store(to_codes(right, scale[None, :]), row, column + 128, work, results, L)
