"""The kernels that plan cascade attention, each with one program for each request.

They group the decoding requests whose block tables have a common prefix, and plan the pass that
reads each group's prefix once. They read the same block table as attention, so a group is always
right. Their records are:

    group   depth, block, leader, rank, size, keys
    prefix  length, splits, the request's member index
    member  token, position, first partial  (written with the decode pass's plan)

A depth is a number of leading keys. A group is the requests that chose the same depth and hold the
same block there. Its leader is the first of them, and only the leader's record has the number of
keys that all have in common.

The attention kernel reads a work tile of this pass as that of a request whose tokens are the
members, whose blocks are the leader's, and whose partial is the index of the split.
"""

import triton
import triton.language as tl

from vllm_plugin.ops.attention.plan_kernel import count_splits
from vllm_plugin.ops.attention.records import field_pointer, load_fields, store_fields

_CHUNK = tl.constexpr(1024)
_BATCH_ARGUMENTS = {
    "do_not_specialize": ["num_requests", "table_stride"],
    "do_not_specialize_on_alignment": ["query_start_ptr", "seq_lens_ptr", "table_ptr"],
}


@triton.jit
def _context_len(request, query_start_ptr, seq_lens_ptr, num_requests):
    """Return the number of keys before a decoding request's token, or 0 for any other request."""
    valid = request < num_requests
    start = tl.load(query_start_ptr + request, valid, other=0)
    decodes = tl.load(query_start_ptr + request + 1, valid, other=0) == start + 1
    return tl.maximum(tl.load(seq_lens_ptr + request, decodes, other=0) - 1, 0)


@triton.jit(**_BATCH_ARGUMENTS)
def choose_depths_kernel(
    query_start_ptr, seq_lens_ptr, table_ptr, groups_ptr, num_requests, table_stride,
    BLOCK_SIZE: tl.constexpr, ALIGNMENT: tl.constexpr, BLOCK_REQUESTS: tl.constexpr,
):  # fmt: skip
    """Choose the depth, ALIGNMENT times a power of two, that saves each request the most reads."""
    request, other = tl.program_id(0), tl.arange(0, BLOCK_REQUESTS)
    keys = _context_len(request, query_start_ptr, seq_lens_ptr, num_requests)
    other_keys = _context_len(other, query_start_ptr, seq_lens_ptr, num_requests)
    depth = keys * 0 + ALIGNMENT
    most_saved, best_depth, best_block = keys * 0, keys * 0, request
    while depth <= keys:
        column_ptr = table_ptr + (depth - 1) // BLOCK_SIZE
        block = tl.load(column_ptr + request.to(tl.int64) * table_stride)
        other_blocks = tl.load(column_ptr + other.to(tl.int64) * table_stride, other_keys >= depth)
        holders = tl.sum(((other_keys >= depth) & (other_blocks == block)).to(tl.int32))
        saved = depth - depth // holders
        if saved > most_saved:
            most_saved, best_depth, best_block = saved, depth, block
        depth = tl.where(holders > 1, 2 * depth, keys + 1)
    store_fields(
        groups_ptr, request, None, (best_depth, best_block, 0, 0, 0, keys // ALIGNMENT * ALIGNMENT)
    )


@triton.jit(**_BATCH_ARGUMENTS)
def form_groups_kernel(
    query_start_ptr, seq_lens_ptr, table_ptr, groups_ptr, num_requests, table_stride,
    BLOCK_SIZE: tl.constexpr, ALIGNMENT: tl.constexpr, BLOCK_REQUESTS: tl.constexpr,
):  # fmt: skip
    """Group the requests that chose the same depth and block, and measure their common prefix.

    A request that chose no depth has its own index for a block, and so is alone in its group.
    """
    request, other = tl.program_id(0), tl.arange(0, BLOCK_REQUESTS)
    depth, block = load_fields(groups_ptr, request, 2)
    other_depths, other_blocks = load_fields(groups_ptr, other, 2)
    in_group = (other < num_requests) & (other_depths == depth) & (other_blocks == block)
    leader, size = tl.min(tl.where(in_group, other, request)), tl.sum(in_group.to(tl.int32))
    rank = tl.sum((in_group & (other < request)).to(tl.int32))
    store_fields(groups_ptr + 2, request, None, (leader, rank, size))

    keys = tl.minimum(
        _context_len(request, query_start_ptr, seq_lens_ptr, num_requests),
        _context_len(leader, query_start_ptr, seq_lens_ptr, num_requests),
    )
    keys = tl.where(size > 1, keys, 0)
    blocks = tl.cdiv(keys, BLOCK_SIZE)
    for base in range(0, blocks, _CHUNK):
        column = base + tl.arange(0, _CHUNK)
        own_ids = tl.load(
            table_ptr + request.to(tl.int64) * table_stride + column, column < blocks, 0
        )
        leader_ids = tl.load(
            table_ptr + leader.to(tl.int64) * table_stride + column, column < blocks, 0
        )
        keys = tl.minimum(
            keys, tl.min(tl.where(own_ids == leader_ids, blocks, column)) * BLOCK_SIZE
        )
    tl.atomic_min(field_pointer(groups_ptr, leader, 5), keys // ALIGNMENT * ALIGNMENT)


@triton.jit(do_not_specialize=["num_requests", "tiles_per_wave"])
def split_prefixes_kernel(
    groups_ptr, prefixes_ptr, work_tiles_ptr, num_requests, tiles_per_wave,
    GROUP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, MIN_SPLIT: tl.constexpr,
    BLOCK_REQUESTS: tl.constexpr,
):  # fmt: skip
    """Split each prefix's keys into fair shares. A leader writes its group's work tiles."""
    request, other = tl.program_id(0), tl.arange(0, BLOCK_REQUESTS)
    other_leaders, _, other_sizes, other_keys = load_fields(groups_ptr + 2, other, 4)
    is_leader = (other < num_requests) & (other_leaders == other) & (other_keys > 0)
    other_sizes, other_keys = (
        tl.where(is_leader, other_sizes, 0),
        tl.where(is_leader, other_keys, 0),
    )
    other_tiles = tl.cdiv(other_sizes * GROUP, BLOCK_M)
    total_cost = tl.sum(other_tiles.to(tl.int64) * other_keys)
    other_work_tiles = other_tiles * count_splits(other_keys, total_cost, tiles_per_wave, MIN_SPLIT)

    leader, rank, size = load_fields(groups_ptr + 2, request, 3)
    keys = tl.load(field_pointer(groups_ptr, leader, 5))
    splits = tl.where(keys > 0, count_splits(keys, total_cost, tiles_per_wave, MIN_SPLIT), 0)
    first_member = tl.sum(tl.where(other < leader, other_sizes, 0))
    first_work_tile = tl.sum(tl.where(other < leader, other_work_tiles, 0))
    store_fields(prefixes_ptr, request, None, (keys, splits, first_member + rank))

    tiles, steps = tl.cdiv(size * GROUP, BLOCK_M), keys // BLOCK_N
    for base in range(0, tl.where(request == leader, tiles * splits, 0), BLOCK_REQUESTS):
        work_tile = base + other
        split = work_tile // tiles  # Tiles that read the same keys run side by side.
        start, end = steps * split // splits * BLOCK_N, steps * (split + 1) // splits * BLOCK_N
        fields = (first_member, size, work_tile % tiles * BLOCK_M, split, leader, keys, start, end)
        store_fields(work_tiles_ptr, first_work_tile + work_tile, split < splits, fields)
    num_work_tiles = tl.sum(other_work_tiles)
    if request == 0:
        tl.store(work_tiles_ptr, num_work_tiles)
