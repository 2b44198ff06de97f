"""Which expert and which rows a program of the small-M kernel takes.

The grid's second axis is one of these:

- a record of `sort_by_expert`, given `tiles_ptr`;
- a token, given `topk_weights_ptr`. The warps then take its top-k ids side by side;
- otherwise, a top-k index.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_plugin.ops.moe.gemv import load_expert_ids


class Routing(NamedTuple):
    ids_ptr: Any
    map_ptr: Any
    order_ptr: Any
    tiles_ptr: Any
    topk_weights_ptr: Any


@gluon.jit
def find_expert(routing, warp, L: gl.constexpr):
    """Return the expert of this program, or of each `warp`. It is -1 where there is no work."""
    tile = gl.program_id(1)
    if L.experts == 0:
        expert = 0
    elif routing.tiles_ptr is not None:
        record_ptr = routing.tiles_ptr + 3 * tile
        expert = gl.where(gl.load(record_ptr + 2) > 0, gl.load(record_ptr), -1)
    else:
        topk_index, exists = tile, True
        if routing.topk_weights_ptr is not None:
            topk_index, exists = tile * L.top_k + warp % L.ranks, warp % L.ranks < L.top_k
        expert = load_expert_ids(
            routing.ids_ptr, routing.map_ptr, topk_index, exists, L.ids, L.experts
        )
    return expert


@gluon.jit
def _topk_index(token, warp, L: gl.constexpr):
    return token * L.top_k + gl.minimum(warp % L.ranks, L.top_k - 1)


@gluon.jit
def find_rows(routing, warp, row, M, L: gl.constexpr):
    """Return where a tile's `row` is in x and in the result, and how many rows the tile has.

    Past those, x's last repeats. Between an expert's two matmuls, rows are in sorted order.
    """
    tile = gl.program_id(1)
    if L.experts == 0:
        x_row, out_row, count = gl.minimum(row, M - 1), row, M
    elif routing.topk_weights_ptr is not None:
        x_row, out_row, count = _topk_index(tile, warp, L) + 0 * row, tile + row, 1
    else:
        sorted_index, topk_index, count = tile + 0 * row, tile + 0 * row, 1
        if routing.tiles_ptr is not None:
            count = gl.load(routing.tiles_ptr + 3 * tile + 2)
            sorted_index = gl.load(routing.tiles_ptr + 3 * tile + 1) + gl.minimum(row, count - 1)
            topk_index = gl.load(routing.order_ptr + sorted_index)
        x_row, out_row = topk_index // L.top_k, sorted_index
        if L.activation is None:
            x_row, out_row = sorted_index, topk_index
    return x_row, out_row, count


@gluon.jit
def load_topk_weights(routing, warp, L: gl.constexpr):
    """Load the top-k weight of each warp's expert."""
    at = _topk_index(gl.program_id(1), warp, L)
    return gl.load(routing.topk_weights_ptr + at).to(gl.float32)
