"""The plan kernel: it divides a batch into items by its real lengths, on the device.

A request's cost is its tiles times the keys that one of them sees. The device runs `lanes` items at
once for each KV head, so a fair item costs total / lanes, and each tile is cut into as many whole
fair items as it holds. However ragged the batch, no item costs twice the fair share (or twice
MIN_SPLIT keys), and all split tiles together need at most `lanes` scratch slots. If that splits
nothing, the tiles that are left over after the last full wave of `lanes` are cut to fill one more.

With shared prefixes, a request's keys start where its group's end, and the slots before its own
hold the prefix's parts. Those slots have room for one token, so a request with more is not split.
"""

import triton
import triton.language as tl

from vllm_plugin.ops.attention.records import load_fields, store_fields

_CHUNK = tl.constexpr(256)
_BY_BATCH = ["num_requests", "num_tokens", "min_query_len", "max_query_len", "lanes", "causal"]


@triton.jit
def _shared(request, num_requests, followers_ptr):
    """The keys that the request's group reads for it, their parts, and its place as a member."""
    keys, parts, place = 0, 0, 0
    if followers_ptr is not None:
        keys, parts, place = load_fields(followers_ptr, tl.minimum(request, num_requests - 1), 3)
        keys, parts = keys * (request < num_requests), parts * (request < num_requests)
    return keys, parts, place


@triton.jit
def _measure(
    request, batch, followers_ptr, GROUP: tl.constexpr, WINDOW: tl.constexpr, ROWS: tl.constexpr
):  # fmt: skip
    """Tiles in this pass, keys that a tile sees, first token, query length and length.

    The tokens behind the last request count as one more request without keys, which zeroes them.
    """
    query_start_ptr, seq_lens_ptr, num_requests, num_tokens, min_query_len, max_query_len = batch
    real = request < num_requests
    start = tl.load(query_start_ptr + request, request <= num_requests, other=num_tokens)
    query_len = tl.load(query_start_ptr + request + 1, real, other=num_tokens) - start
    seq_len = tl.load(seq_lens_ptr + request, real, other=0)
    in_pass = (query_len >= min_query_len) & (query_len <= max_query_len)
    tiles = tl.where(in_pass, tl.cdiv(query_len * GROUP, ROWS), 0)
    span = seq_len
    if followers_ptr is not None:
        span = tl.where(query_len == 1, span - _shared(request, num_requests, followers_ptr)[0], 0)
    if WINDOW is not None:
        span = tl.minimum(span, WINDOW + tl.minimum(query_len - 1, ROWS // GROUP))
    return tiles, span, start, query_len, seq_len


@triton.jit
def _keys_of_part(
    first_row, query_len, seq_len, context, shared_keys, part, parts,
    GROUP: tl.constexpr, WINDOW: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Start and end of one part of the keys that a tile sees, cut at whole turns."""
    last_query = tl.minimum((first_row + ROWS - 1) // GROUP, query_len - 1)
    high = tl.maximum(tl.minimum(context + last_query + 1, seq_len), 0)
    low = tl.zeros_like(high) + shared_keys
    if WINDOW is not None:
        low = tl.maximum(context + first_row // GROUP - WINDOW + 1, 0)
    turns = tl.cdiv(high, KEYS) - low // KEYS
    key_start = (low // KEYS + turns * part // parts) * KEYS
    key_end = (low // KEYS + turns * (part + 1) // parts) * KEYS
    return tl.maximum(key_start, low), tl.minimum(key_end, high)


@triton.jit
def count_parts(span, total_cost, lanes, MIN_SPLIT: tl.constexpr):
    fair_items = (span.to(tl.int64) * lanes // tl.maximum(total_cost, 1)).to(tl.int32)
    return tl.maximum(tl.minimum(fair_items, span // MIN_SPLIT), 1)


@triton.jit
def _parts_of(span, tiles_before, shares, MIN_SPLIT: tl.constexpr):
    total_cost, lanes, first_left_over, parts_if_left_over = shares
    filling = tl.where(tiles_before >= first_left_over, parts_if_left_over, 1)
    filling = tl.minimum(filling, span // MIN_SPLIT)
    return tl.maximum(count_parts(span, total_cost, lanes, MIN_SPLIT), filling)


@triton.jit(
    do_not_specialize=_BY_BATCH,
    do_not_specialize_on_alignment=["query_start_ptr", "seq_lens_ptr"],
)
def divide_work_kernel(
    query_start_ptr, seq_lens_ptr, items_ptr, merges_ptr, followers_ptr, members_ptr,
    num_requests, num_tokens, min_query_len, max_query_len, lanes, causal, shorter_cost,
    GROUP: tl.constexpr, WINDOW: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    MIN_SPLIT: tl.constexpr,
):  # fmt: skip
    """One program a request. Each sums over the others itself, so none waits for another.

    A key of a request that is too short for this pass costs `shorter_cost` of a tile's key.
    """
    request = tl.program_id(0)
    batch = (query_start_ptr, seq_lens_ptr, num_requests, num_tokens, min_query_len, max_query_len)
    chunk = tl.arange(0, _CHUNK)
    costs, shorter_keys = tl.zeros([_CHUNK], tl.int64), tl.zeros([_CHUNK], tl.float32)
    busy, spans = tl.zeros([_CHUNK], tl.int32), tl.zeros([_CHUNK], tl.int32)
    for base in range(0, num_requests, _CHUNK):
        others = _measure(base + chunk, batch, followers_ptr, GROUP, WINDOW, ROWS)
        costs += others[0].to(tl.int64) * others[1]
        shorter_keys += tl.where((others[3] > 0) & (others[3] < min_query_len), others[1], 0)
        busy += tl.where(others[1] > 0, others[0], 0)
        spans = tl.maximum(spans, tl.where(others[0] > 0, others[1], 0))
    total_cost, busy_tiles = tl.sum(costs), tl.sum(busy)
    left_over = busy_tiles % lanes
    unsplit = count_parts(tl.max(spans), total_cost, lanes, MIN_SPLIT) == 1
    filling = tl.where(unsplit & (busy_tiles > lanes), lanes // tl.maximum(left_over, 1), 1)
    shares = (total_cost, lanes, busy_tiles - left_over, filling)

    first_item, first_slot, first_merge, busy_before = 0, 0, 0, 0
    for base in range(0, request, _CHUNK):
        others = _measure(base + chunk, batch, followers_ptr, GROUP, WINDOW, ROWS)
        their_tiles = tl.where(base + chunk < request, others[0], 0)
        their_busy = tl.where(others[1] > 0, their_tiles, 0)
        before_them = busy_before + tl.cumsum(their_busy) - their_busy
        their_parts = _parts_of(others[1], before_them, shares, MIN_SPLIT)
        their_slots = their_parts + _shared(base + chunk, num_requests, followers_ptr)[1]
        split_tiles = tl.where(their_slots > 1, their_tiles, 0)
        first_item += tl.sum(their_tiles * their_parts)
        first_slot += tl.sum(split_tiles * their_slots)
        first_merge += tl.sum(split_tiles)
        busy_before += tl.sum(their_busy)

    tiles, span, start, query_len, seq_len = _measure(
        request, batch, followers_ptr, GROUP, WINDOW, ROWS
    )
    shared_keys, shared_parts, place = _shared(request, num_requests, followers_ptr)
    context = seq_len - causal * query_len
    parts = _parts_of(span, busy_before, shares, MIN_SPLIT)
    slots = shared_parts + parts
    if members_ptr is not None:
        store_fields(members_ptr, place, shared_parts > 0, (start, context, first_slot))
    for base in range(0, tiles * parts, _CHUNK):
        item = base + chunk
        exists, part = item < tiles * parts, item % parts
        # A request's last tile sees the most keys, so it starts first.
        first_row = (tiles - 1 - item // parts) * ROWS
        key_start, key_end = _keys_of_part(
            first_row, query_len, seq_len, context, shared_keys, part, parts,
            GROUP, WINDOW, ROWS, KEYS,
        )  # fmt: skip
        slot = tl.where(slots > 1, first_slot + shared_parts + item, -1)
        fields = (start, query_len, first_row, slot, request, context, key_start, key_end)
        store_fields(items_ptr, first_item + item, exists, fields)
        merge = (start, query_len, first_row, slot - shared_parts, slots)
        begins_a_split = exists & (slots > 1) & (part == 0)
        store_fields(merges_ptr, first_merge + item // parts, begins_a_split, merge)

    if request == num_requests:
        tl.store(items_ptr, first_item + tiles)
        tl.store(items_ptr + 1, 0)
        rest = tl.sum(shorter_keys) * shorter_cost
        tl.store(items_ptr + 2, (100 * rest / (rest + total_cost + 1)).to(tl.int32))
        tl.store(merges_ptr, first_merge)
