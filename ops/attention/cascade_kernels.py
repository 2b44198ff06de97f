"""Three kernels that find the decoding requests whose block tables begin alike, and plan the pass
that reads each group's common keys once. Each has one program a request.

They use the very table that attention reads, so a group is always right. Their records are:

    group     depth, block, leader, rank, size, keys
    follower  shared keys, their parts, place among the members
    member    token, position, first slot  (written with the decode pass's plan)

A group is the requests that chose the same depth and hold the same block there. Its leader is the
first of them, and only the leader's record has the keys that all have in common.

An item of this pass is read as one of a request whose tokens are the members, whose blocks are the
leader's, and whose slot is the number of the part.
"""

import triton
import triton.language as tl

from vllm_plugin.ops.attention.plan_kernel import count_parts
from vllm_plugin.ops.attention.records import field_pointer, load_fields, store_fields

_CHUNK = tl.constexpr(1024)
_BY_BATCH = {
    "do_not_specialize": ["num_requests", "table_stride"],
    "do_not_specialize_on_alignment": ["query_start_ptr", "seq_lens_ptr", "table_ptr"],
}


@triton.jit
def _earlier_keys(request, query_start_ptr, seq_lens_ptr, num_requests):
    """The keys before a request's token, or none unless it brings exactly one."""
    real = request < num_requests
    start = tl.load(query_start_ptr + request, real, other=0)
    decodes = tl.load(query_start_ptr + request + 1, real, other=0) == start + 1
    return tl.maximum(tl.load(seq_lens_ptr + request, decodes, other=0) - 1, 0)


@triton.jit(**_BY_BATCH)
def choose_depths_kernel(
    query_start_ptr, seq_lens_ptr, table_ptr, groups_ptr, num_requests, table_stride,
    BLOCK_SIZE: tl.constexpr, UNIT: tl.constexpr, REQUESTS: tl.constexpr,
):  # fmt: skip
    """Of depths that double, a request takes the one at which sharing spares it the most keys."""
    request, other = tl.program_id(0), tl.arange(0, REQUESTS)
    keys = _earlier_keys(request, query_start_ptr, seq_lens_ptr, num_requests)
    their_keys = _earlier_keys(other, query_start_ptr, seq_lens_ptr, num_requests)
    depth = keys * 0 + UNIT
    most_spared, best_depth, best_block = keys * 0, keys * 0, request
    while depth <= keys:
        column_ptr = table_ptr + (depth - 1) // BLOCK_SIZE
        block = tl.load(column_ptr + request.to(tl.int64) * table_stride)
        theirs = tl.load(column_ptr + other.to(tl.int64) * table_stride, their_keys >= depth)
        holders = tl.sum(((their_keys >= depth) & (theirs == block)).to(tl.int32))
        spared = depth - depth // holders
        if spared > most_spared:
            most_spared, best_depth, best_block = spared, depth, block
        depth = tl.where(holders > 1, 2 * depth, keys + 1)
    store_fields(groups_ptr, request, None, (best_depth, best_block, 0, 0, 0, keys // UNIT * UNIT))


@triton.jit(**_BY_BATCH)
def form_groups_kernel(
    query_start_ptr, seq_lens_ptr, table_ptr, groups_ptr, num_requests, table_stride,
    BLOCK_SIZE: tl.constexpr, UNIT: tl.constexpr, REQUESTS: tl.constexpr,
):  # fmt: skip
    """A request that chose no depth has its own number for a block, and so stands alone."""
    request, other = tl.program_id(0), tl.arange(0, REQUESTS)
    depth, block = load_fields(groups_ptr, request, 2)
    their_depths, their_blocks = load_fields(groups_ptr, other, 2)
    together = (other < num_requests) & (their_depths == depth) & (their_blocks == block)
    leader, size = tl.min(tl.where(together, other, request)), tl.sum(together.to(tl.int32))
    rank = tl.sum((together & (other < request)).to(tl.int32))
    store_fields(groups_ptr + 2, request, None, (leader, rank, size))

    keys = tl.minimum(
        _earlier_keys(request, query_start_ptr, seq_lens_ptr, num_requests),
        _earlier_keys(leader, query_start_ptr, seq_lens_ptr, num_requests),
    )
    keys = tl.where(size > 1, keys, 0)
    blocks = tl.cdiv(keys, BLOCK_SIZE)
    for base in range(0, blocks, _CHUNK):
        column = base + tl.arange(0, _CHUNK)
        own = tl.load(table_ptr + request.to(tl.int64) * table_stride + column, column < blocks, 0)
        led = tl.load(table_ptr + leader.to(tl.int64) * table_stride + column, column < blocks, 0)
        keys = tl.minimum(keys, tl.min(tl.where(own == led, blocks, column)) * BLOCK_SIZE)
    tl.atomic_min(field_pointer(groups_ptr, leader, 5), keys // UNIT * UNIT)


@triton.jit(do_not_specialize=["num_requests", "lanes"])
def divide_prefixes_kernel(
    groups_ptr, followers_ptr, items_ptr, num_requests, lanes,
    GROUP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, MIN_SPLIT: tl.constexpr,
    REQUESTS: tl.constexpr,
):  # fmt: skip
    """Prefixes are cut into fair shares, as any keys are. A leader writes its group's items."""
    request, other = tl.program_id(0), tl.arange(0, REQUESTS)
    their_leaders, _, their_sizes, their_keys = load_fields(groups_ptr + 2, other, 4)
    leads = (other < num_requests) & (their_leaders == other) & (their_keys > 0)
    their_sizes, their_keys = tl.where(leads, their_sizes, 0), tl.where(leads, their_keys, 0)
    their_tiles = tl.cdiv(their_sizes * GROUP, ROWS)
    total_cost = tl.sum(their_tiles.to(tl.int64) * their_keys)
    their_items = their_tiles * count_parts(their_keys, total_cost, lanes, MIN_SPLIT)

    leader, rank, size = load_fields(groups_ptr + 2, request, 3)
    keys = tl.load(field_pointer(groups_ptr, leader, 5))
    parts = tl.where(keys > 0, count_parts(keys, total_cost, lanes, MIN_SPLIT), 0)
    first_member = tl.sum(tl.where(other < leader, their_sizes, 0))
    first_item = tl.sum(tl.where(other < leader, their_items, 0))
    store_fields(followers_ptr, request, None, (keys, parts, first_member + rank))

    tiles, turns = tl.cdiv(size * GROUP, ROWS), keys // KEYS
    for base in range(0, tl.where(request == leader, tiles * parts, 0), REQUESTS):
        item = base + other
        part = item // tiles  # Tiles that read the same keys run side by side.
        start, end = turns * part // parts * KEYS, turns * (part + 1) // parts * KEYS
        fields = (first_member, size, item % tiles * ROWS, part, leader, keys, start, end)
        store_fields(items_ptr, first_item + item, part < parts, fields)
    items = tl.sum(their_items)
    if request == 0:
        tl.store(items_ptr, items)
