"""The persistent kernel's dynamic tile scheduler, and the epilogue that stores a work tile."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_plugin.ops.attention.hopper.pipeline import WGMMA_M
from vllm_plugin.ops.attention.hopper.softmax import to_row_layout
from vllm_plugin.ops.attention.records import load_count, load_fields
from vllm_plugin.ops.attention.rows import (
    finalise_rows,
    head_pointers,
    quantise_rows,
    store_partial,
    unpack_rows,
)

_SCALAR_LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class TileScheduler(NamedTuple):
    work_tiles_ptr: Any
    num_tiles: Any
    programs: Any  # the programs that take tiles; the others exit at once
    mailbox: Any  # The producer writes the next tile's id here, with each tile's queries.


class WorkTile(NamedTuple):
    """A work tile's record (see `records.py`), for one KV head."""

    id: Any
    kv_head: Any
    first_token: Any
    query_len: Any
    first_row: Any
    partial: Any
    request: Any
    context: Any
    start: Any
    end: Any


class Outputs(NamedTuple):
    out_ptr: Any
    out_strides: Any
    lse_ptr: Any
    out_scales_ptr: Any
    sinks_ptr: Any
    partials_ptr: Any
    partial_lse_ptr: Any


@gluon.constexpr_function
def _store_layout(columns: int) -> Any:
    """Return a layout in which each warp keeps its rows, and a thread stores 16 bytes at once."""
    further = [[0, 1 << bit] for bit in range(5, columns.bit_length() - 1)]
    registers = [[0, 1], [0, 2], [0, 4], [8, 0], *further]
    lanes = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def make_scheduler(work_tiles_ptr, C: gl.constexpr):
    """Count the work tiles, and choose how many programs take them.

    It leaves SMs to the decode pass that overlaps this one, unless that would add a wave of tiles.
    """
    num_tiles = load_count(work_tiles_ptr) * C.kv_heads
    wanted = gl.cdiv(gl.num_programs(0) * load_count(work_tiles_ptr + 2), 100)
    programs = gl.minimum(
        gl.cdiv(num_tiles, gl.maximum(num_tiles // wanted, 1)), gl.num_programs(0)
    )
    mailbox = gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return TileScheduler(work_tiles_ptr, num_tiles, programs, mailbox)


@gluon.jit
def first_tile(scheduler, C: gl.constexpr):
    """Load this program's first work tile. A program that is left idle gets one past the last."""
    program = gl.program_id(0)
    return load_tile(
        scheduler, gl.where(program < scheduler.programs, program, scheduler.num_tiles), C
    )


@gluon.jit
def load_tile(scheduler, tile_id, C: gl.constexpr):
    """Load a work tile. Past the last one, only its id is meaningful."""
    record = load_fields(
        scheduler.work_tiles_ptr,
        gl.where(tile_id < scheduler.num_tiles, tile_id // C.kv_heads, 0),
        8,
    )
    return WorkTile(tile_id, tile_id % C.kv_heads, *record)


@gluon.jit
def claim_next_tile(scheduler):
    """Take the next tile's id from the atomic counter. The plan's order is longest first.

    The program that takes the last count resets the counter for the next launch.
    """
    tile_id = scheduler.programs
    if tile_id < scheduler.num_tiles:
        count = gl.atomic_add(scheduler.work_tiles_ptr + 1, 1, sem="relaxed")
        gl.store(scheduler.work_tiles_ptr + 1, 0, count == scheduler.num_tiles - 1)
        tile_id += count
    return tile_id


@gluon.jit
def publish_tile(scheduler, tile_id):
    """Pass the next work tile's id from the producer to the consumers."""
    scheduler.mailbox.store(gl.full([1], 0, gl.int32, _SCALAR_LAYOUT) + tile_id)


@gluon.jit
def receive_tile(scheduler, C: gl.constexpr):
    """Load the work tile that the producer published."""
    return load_tile(scheduler, gl.max(scheduler.mailbox.load(_SCALAR_LAYOUT), 0), C)


@gluon.jit
def kv_steps(tile, C: gl.constexpr):
    """Return a tile's first key, aligned to block_n, and its number of K/V steps.

    A tile without keys has one step, which is fully masked.
    """
    first_key = tile.start & -C.block_n
    return first_key, gl.maximum(gl.cdiv(tile.end - first_key, C.block_n), 1)


@gluon.jit
def _output_pointers(like, outputs, tile, row_offset, first_column, C: gl.constexpr):
    """Return a consumer's output indices, pointers and mask, in the layout of `like`."""
    LAYOUT: gl.constexpr = like.type.layout
    row = row_offset + gl.arange(0, WGMMA_M, gl.SliceLayout(1, LAYOUT))
    column = first_column + gl.arange(0, like.shape[1], gl.SliceLayout(0, LAYOUT))
    query, head, valid = unpack_rows(tile.first_row + row, tile.kv_head, tile.query_len, C.group)
    token, valid = tile.first_token + query, valid & (row < C.block_m)
    out_ptrs, mask = head_pointers(
        outputs.out_ptr, outputs.out_strides, token, head, valid, column, C.value_size
    )
    return row, column, token, head, valid, out_ptrs, mask


@gluon.jit
def store_output(acc, row_max, row_sum, outputs, tile, row_offset, first_column, C: gl.constexpr):
    """Store a consumer's output or split-KV partial, `row_offset` rows into the query tile."""
    COLUMNS: gl.constexpr = acc.shape[1]
    state = acc, to_row_layout(row_max, acc), to_row_layout(row_sum, acc)
    row, column, token, head, valid, out_ptrs, mask = _output_pointers(
        acc, outputs, tile, row_offset, first_column, C
    )
    if tile.partial < 0:
        out = finalise_rows(
            state, out_ptrs, mask, outputs.lse_ptr, outputs.sinks_ptr, token, head, valid,
            C.kv_heads * C.group,
        )  # fmt: skip
        out = quantise_rows(
            out, outputs.out_scales_ptr, row, token, head, valid, C.kv_heads * C.group,
            C.paired_scales,
        )  # fmt: skip
        out = out.to(out_ptrs.dtype.element_ty)
        # Wider tiles leave no shared memory for this, and the layout needs 32 columns.
        if C.value_size < 512 and COLUMNS >= 32:
            out = gl.convert_layout(out, _store_layout(COLUMNS))
        vectorised = _output_pointers(out, outputs, tile, row_offset, first_column, C)
        gl.store(vectorised[5], out, vectorised[6])
    else:
        row += (tile.partial * C.kv_heads + tile.kv_head) * C.block_m
        store_partial(
            state, outputs.partials_ptr, outputs.partial_lse_ptr, row, valid, column, C.value_size
        )
