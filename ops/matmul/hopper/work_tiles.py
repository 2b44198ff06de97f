"""The persistent kernel's work tiles, each one split of an output tile, and their epilogue.

For experts, x is sorted by expert, and each M tile has a record of (expert, first row, rows).
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_plugin.ops.fp8 import scale_to_fit, to_codes
from vllm_plugin.ops.matmul.epilogue import bias_and_gate, weight_rows
from vllm_plugin.ops.matmul.hopper.tiles import MAX_SPLIT_AREA

_MAX_SPLIT_AREA = gl.constexpr(MAX_SPLIT_AREA)
_GROUP_M = gl.constexpr(8)  # tiles of x that cross the weight together, so both stay in L2


class Work(NamedTuple):
    m: Any
    splits: Any
    work_tiles: Any
    records_ptr: Any


class Rows(NamedTuple):
    """The rows of x that share a work tile's weight."""

    expert: Any
    end: Any
    in_result: Any  # from `with_result_rows`


class Results(NamedTuple):
    out_ptr: Any
    out_stride: Any
    out_scales_ptr: Any
    partials_ptr: Any
    semaphores_ptr: Any
    order_ptr: Any  # the result's row for each of x's, if they differ


@gluon.jit
def weight_rows_of(index, L: gl.constexpr):
    """Map indices along a tile's N axis to weight rows."""
    return weight_rows(index, L.n, gl.constexpr(L.activation), 8)


@gluon.jit
def locate_tile(work_tile, work, L: gl.constexpr, T: gl.constexpr):
    """Return a work tile's start along M, its start as `weight_rows_of` counts, and its K steps."""
    BLOCK_N: gl.constexpr = T.block_n * T.n_tiles
    BLOCK_M: gl.constexpr = T.block_m * T.m_tiles
    TILES_IN_GROUP: gl.constexpr = (L.weight_rows + BLOCK_N - 1) // BLOCK_N * _GROUP_M
    STEPS: gl.constexpr = (L.k + T.block_k - 1) // T.block_k
    splits = 1 if L.experts > 0 else work.splits
    tile, split = work_tile // splits, work_tile % splits
    first_m, tile = tile // TILES_IN_GROUP * _GROUP_M, tile % TILES_IN_GROUP
    group_m = gl.minimum((work.m + BLOCK_M - 1) // BLOCK_M - first_m, _GROUP_M)
    first, last = split * STEPS // splits, (split + 1) * STEPS // splits
    return (first_m + tile % group_m) * BLOCK_M, tile // group_m * BLOCK_N, first, last


@gluon.jit
def locate_rows(m_start, work, L: gl.constexpr, T: gl.constexpr):
    """Return the first row of x, and the `Rows`, of the M tile that `locate_tile` gave."""
    expert, end = 0, work.m
    if L.experts > 0:
        record_ptr = work.records_ptr + m_start // (T.block_m * T.m_tiles) * 3
        expert, m_start = gl.load(record_ptr), gl.load(record_ptr + 1)
        end = m_start + gl.load(record_ptr + 2)
    return m_start, Rows(expert, end, 0)


@triton.constexpr_function
def _store_layout(block_n, run):
    """Return the layout of a result of [N, M] in which a thread has `run` neighbours along N."""
    threads = block_n // run
    return gl.BlockedLayout([run, 1], [threads, 32 // threads], [1, 4], [0, 1])


@gluon.jit
def with_result_rows(rows, m_start, results, BLOCK_N: gl.constexpr, BLOCK_M: gl.constexpr):
    """Load where a piece's rows go in the result. The main loop then hides that read."""
    if results.order_ptr is not None:
        LAYOUT: gl.constexpr = gl.SliceLayout(0, _store_layout(BLOCK_N, 8))
        offs_m = m_start + gl.arange(0, BLOCK_M, LAYOUT)[None, :]
        in_result = gl.load(results.order_ptr + gl.minimum(offs_m, rows.end - 1))
        rows = Rows(rows.expert, rows.end, in_result)
    return rows


@gluon.jit
def _reduce_split_k(acc, results, tile, split, splits):
    """Store this split's partials. The last warpgroup to arrive reduces them all.

    It adds them in the order of the splits, so the bits never vary.
    """
    SIZE: gl.constexpr = 64 * acc.shape[1]
    down = gl.arange(0, 64, gl.SliceLayout(1, acc.type.layout))[:, None]
    across = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))[None, :]
    # A warp's registers lie side by side.
    ptrs = results.partials_ptr + tile * splits * SIZE + (down * 8 + across // 8 * 512 + across % 8)
    gl.store(ptrs + split * SIZE, acc)
    tl.debug_barrier()  # One thread announces the stores of all.
    is_last = gl.atomic_add(results.semaphores_ptr + tile, 1, sem="acq_rel") == splits - 1
    if is_last:
        gl.store(results.semaphores_ptr + tile, 0)
        acc = gl.load(ptrs, cache_modifier=".cg") + gl.load(ptrs + SIZE, cache_modifier=".cg")
        for other in range(2, splits):
            acc += gl.load(ptrs + other * SIZE, cache_modifier=".cg")
    return acc, is_last


@gluon.jit
def _add_bias_and_gate(acc, n_start, rows, bias_ptr, L: gl.constexpr):
    """Add the bias to an accumulator of [N, M], and apply the gated activation."""
    index = n_start + gl.arange(0, acc.shape[0], gl.SliceLayout(1, acc.type.layout))
    weight_row = weight_rows_of(index, L)[:, None] + rows.expert * L.weight_rows
    return bias_and_gate(acc, bias_ptr, weight_row, gl.constexpr(L.activation), 8)


@gluon.jit
def _store(acc, m_start, n_start, rows, results, L: gl.constexpr):
    if L.activation is not None:
        n_start //= 2
    RUN: gl.constexpr = 8 if results.out_scales_ptr is None else 16
    RUNS: gl.constexpr = _store_layout(acc.shape[0], RUN)
    offs_n = n_start + gl.arange(0, acc.shape[0], gl.SliceLayout(1, RUNS))[:, None]
    offs_m = m_start + gl.arange(0, acc.shape[1], gl.SliceLayout(0, RUNS))[None, :]
    out_row = offs_m if results.order_ptr is None else rows.in_result
    ptrs = results.out_ptr + out_row.to(gl.int64) * results.out_stride + offs_n
    mask = (offs_m < rows.end) & (offs_n < L.n)
    if L.add:
        acc += gl.convert_layout(gl.load(ptrs, mask), acc.type.layout).to(gl.float32)
    gl.store(ptrs, gl.convert_layout(acc.to(ptrs.dtype.element_ty), RUNS), mask)


@gluon.jit
def finish_tile(
    acc, work_tile, piece, m_start, n_start, rows, work, results, bias_ptr,
    L: gl.constexpr, T: gl.constexpr,
):  # fmt: skip
    """Reduce split-K, apply the epilogue and store one piece of a work tile.

    A piece is the result of 64 rows of the MMA's left operand.
    """
    PIECES: gl.constexpr = T.m_tiles * T.n_tiles * (T.block_m // 64 if L.bits > 4 else 1)
    is_last = True if L.experts > 0 else work.splits == 1
    SPLITS: gl.constexpr = T.block_m * T.block_n <= _MAX_SPLIT_AREA and not T.wide
    if SPLITS and L.experts == 0 and results.partials_ptr is not None and work.splits > 1:
        tile = work_tile // work.splits * PIECES + piece
        acc, is_last = _reduce_split_k(acc, results, tile, work_tile % work.splits, work.splits)
    if is_last:
        result = gl.permute(acc, [1, 0]) if L.bits > 4 else acc
        result = _add_bias_and_gate(result, n_start, rows, bias_ptr, L)
        _store(result, m_start, n_start, rows, results, L)


@gluon.jit
def quantise_and_store(accs, m_start, n_start, rows, results, bias_ptr, L: gl.constexpr):
    """Gate, quantise and store two neighbouring pieces, which give one block of each row."""
    left = _add_bias_and_gate(gl.permute(accs[0], [1, 0]), n_start, rows, bias_ptr, L)
    right = _add_bias_and_gate(gl.permute(accs[1], [1, 0]), n_start + 128, rows, bias_ptr, L)
    scale = scale_to_fit(gl.max(gl.maximum(gl.abs(left), gl.abs(right)), 0))
    offs_m = m_start + gl.arange(0, 64, scale.type.layout)
    scale_ptrs = results.out_scales_ptr + offs_m * (L.n // 128) + n_start // 256
    gl.store(scale_ptrs, scale, offs_m < rows.end)
    _store(to_codes(left, scale[None, :]), m_start, n_start, rows, results, L)
    _store(to_codes(right, scale[None, :]), m_start, n_start + 128, rows, results, L)
