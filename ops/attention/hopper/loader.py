"""The warps that copy queries, keys and values into shared memory, ahead of their use.

A copy goes 16 bytes a thread, and not through the tensor copy engine: what a request does not own
may hold NaN, and a masked copy writes zeros.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_plugin.ops.attention.hopper import pipeline, work_tiles
from vllm_plugin.ops.attention.hopper.pipeline import GROUP_ROWS
from vllm_plugin.ops.attention.rows import head_pointers, tile_rows
from vllm_plugin.ops.gluon_copies import async_load

# Eight threads take 128 bytes of a row, so a thread has few rows to look up.
_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Queries(NamedTuple):
    """One part of the queries' channels, with a tile for each GROUP_ROWS rows."""

    tiles: Any
    ptr: Any
    strides: Any


class Cached(NamedTuple):
    """One part of the keys' or values' channels, with a tile for each slot of their ring."""

    tiles: Any
    ptr: Any
    head_stride: Any
    block_stride: Any
    token_stride: Any


class Stream(NamedTuple):
    ring: Any
    parts: Any


@gluon.jit
def _copy_queries(parts, unit, C: gl.constexpr):
    for group in gl.static_range(1 if C.latent else 2):
        row = group * GROUP_ROWS + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, _LAYOUT))
        query, head, exists = tile_rows(unit.first_row + row, unit.kv_head, unit.query_len, C.group)
        for index in gl.static_range(len(parts)):
            part = parts[index]
            column = gl.arange(0, part.tiles.shape[2], gl.SliceLayout(0, _LAYOUT))
            pointers, mask = head_pointers(
                part.ptr, part.strides, unit.first_token + query, head, exists & (row < C.rows),
                column, part.tiles.shape[2],
            )  # fmt: skip
            async_load(part.tiles.index(group), pointers, mask)


@gluon.jit
def _copy_turn(stream, use, table_ptr, unit, base, C: gl.constexpr):
    in_turn = gl.arange(0, C.keys, gl.SliceLayout(1, _LAYOUT))
    key = base + in_turn
    owned = key < unit.end
    if C.window is not None:
        owned &= key >= unit.start
    if C.keys % C.block_size == 0:
        place, offset = base // C.block_size + in_turn // C.block_size, in_turn % C.block_size
    else:
        place, offset = key // C.block_size, key % C.block_size
    block = gl.load(table_ptr + place, owned, other=0).to(gl.int64)

    pipeline.wait_until_free(stream.ring, use)
    for index in gl.static_range(len(stream.parts)):
        part = stream.parts[index]
        column = gl.arange(0, part.tiles.shape[2], gl.SliceLayout(0, _LAYOUT))
        rows = part.ptr + unit.kv_head.to(gl.int64) * part.head_stride
        rows += block * part.block_stride + offset.to(gl.int64) * part.token_stride
        tile = part.tiles.index(pipeline.slot_of(stream.ring, use))
        async_load(tile, rows[:, None] + column[None, :], owned[:, None], cache_modifier=".cg")
    pipeline.fill_once_copied(stream.ring, use)


@gluon.jit
def load_units(work, queries, keys, values, table, C: gl.constexpr):
    """Values follow a turn behind keys, as they are needed. Latent attention has none."""
    unit, taken, use = work_tiles.first_unit(work, C), 0, 0
    while unit.number < work.units:
        table_ptr = table[0] + unit.request.to(gl.int64) * table[1]
        base, turns = work_tiles.turns_of(unit, C)
        _copy_turn(keys, use, table_ptr, unit, base, C)

        following = work_tiles.announce_next(work)
        pipeline.wait_until_free(queries.ring, taken)
        _copy_queries(queries.parts, unit, C)
        pipeline.fill_once_copied(queries.ring, taken)
        work_tiles.post(work, following)
        pipeline.fill(queries.ring, taken)

        for turn in range(1, turns + 1):
            if turn < turns:
                _copy_turn(keys, use + 1, table_ptr, unit, base + C.keys, C)
            if values is not None:
                _copy_turn(values, use, table_ptr, unit, base, C)
            base, use = base + C.keys, use + 1
        unit, taken = work_tiles.read_unit(work, following, C), taken + 1
