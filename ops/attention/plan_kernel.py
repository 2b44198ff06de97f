"""The plan kernel: it divides a batch into work tiles by its real lengths, on the device.

A request's cost is its query tiles times the keys that one of them sees. The device runs
`tiles_per_wave` work tiles at once for each KV head, so a work tile's fair share is the total cost
over that. Each query tile's keys are split into as many whole fair shares as they hold. However
ragged the batch, no work tile costs twice the fair share (or twice MIN_SPLIT keys), and all split
query tiles together need at most `tiles_per_wave` partials. If that splits nothing, the tail of
tiles after the last full wave is split to fill one more wave.

Decodes may run beside a prefill pass. That pass then takes a share of the SMs by its cost, and its
wave is only so large.

A decode pass starts its longest work tiles first, so that the short ones fill the gaps at its end.

Under cascade attention, a request's keys start where its shared prefix ends, and the prefix's
partials come just before its own. Those partials have room for one token, so a request with more is
not split.
"""

import triton
import triton.language as tl

from vllm_plugin.ops.attention.records import load_fields, store_fields

_CHUNK = tl.constexpr(256)
_TILE_COST = tl.constexpr(256)  # To start and store a prefill tile takes as long as so many keys.
_BATCH_ARGUMENTS = [
    "num_requests", "num_tokens", "min_query_len", "max_query_len", "tiles_per_wave", "causal",
    "longest_first",
]  # fmt: skip


@triton.jit
def _load_prefix(request, num_requests, prefixes_ptr):
    """Load the length of a request's shared prefix, its splits, and the request's member index."""
    keys, splits, member = 0, 0, 0
    if prefixes_ptr is not None:
        keys, splits, member = load_fields(prefixes_ptr, tl.minimum(request, num_requests - 1), 3)
        keys, splits = keys * (request < num_requests), splits * (request < num_requests)
    return keys, splits, member


@triton.jit
def _measure_request(
    request, batch, prefixes_ptr, GROUP: tl.constexpr, WINDOW: tl.constexpr, BLOCK_M: tl.constexpr
):  # fmt: skip
    """Return a request's (query tiles, keys a tile sees, first token, query_len, seq_len).

    A request of another pass has no tiles. The padding tokens after the last request count as one
    more request without keys, so their output is zeroed.
    """
    query_start_ptr, seq_lens_ptr, num_requests, num_tokens, min_query_len, max_query_len = batch
    valid = request < num_requests
    start = tl.load(query_start_ptr + request, request <= num_requests, other=num_tokens)
    query_len = tl.load(query_start_ptr + request + 1, valid, other=num_tokens) - start
    seq_len = tl.load(seq_lens_ptr + request, valid, other=0)
    in_pass = (query_len >= min_query_len) & (query_len <= max_query_len)
    tiles = tl.where(in_pass, tl.cdiv(query_len * GROUP, BLOCK_M), 0)
    kv_len = seq_len
    if prefixes_ptr is not None:
        kv_len = tl.where(
            query_len == 1, kv_len - _load_prefix(request, num_requests, prefixes_ptr)[0], 0
        )
    if WINDOW is not None:
        kv_len = tl.minimum(kv_len, WINDOW + tl.minimum(query_len - 1, BLOCK_M // GROUP))
    return tiles, kv_len, start, query_len, seq_len


@triton.jit
def _split_key_range(
    first_row, query_len, seq_len, context, prefix_len, split, splits,
    GROUP: tl.constexpr, WINDOW: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Return the start and end of one split of a query tile's keys, cut at whole K/V steps."""
    last_query = tl.minimum((first_row + BLOCK_M - 1) // GROUP, query_len - 1)
    high = tl.maximum(tl.minimum(context + last_query + 1, seq_len), 0)
    low = tl.zeros_like(high) + prefix_len
    if WINDOW is not None:
        low = tl.maximum(context + first_row // GROUP - WINDOW + 1, 0)
    steps = tl.cdiv(high, BLOCK_N) - low // BLOCK_N
    key_start = (low // BLOCK_N + steps * split // splits) * BLOCK_N
    key_end = (low // BLOCK_N + steps * (split + 1) // splits) * BLOCK_N
    return tl.maximum(key_start, low), tl.minimum(key_end, high)


@triton.jit
def count_splits(kv_len, total_cost, tiles_per_wave, MIN_SPLIT: tl.constexpr):
    """Return how many whole fair shares `kv_len` keys hold, each of MIN_SPLIT keys or more."""
    fair_splits = (kv_len.to(tl.int64) * tiles_per_wave // tl.maximum(total_cost, 1)).to(tl.int32)
    return tl.maximum(tl.minimum(fair_splits, kv_len // MIN_SPLIT), 1)


@triton.jit
def _choose_splits(kv_len, tiles_before, balance, MIN_SPLIT: tl.constexpr):
    """Return a request's splits: its fair shares, or more if that fills the tail wave."""
    total_cost, tiles_per_wave, first_tail_tile, tail_splits = balance
    wave_splits = tl.where(tiles_before >= first_tail_tile, tail_splits, 1)
    wave_splits = tl.minimum(wave_splits, kv_len // MIN_SPLIT)
    return tl.maximum(count_splits(kv_len, total_cost, tiles_per_wave, MIN_SPLIT), wave_splits)


@triton.jit(
    do_not_specialize=_BATCH_ARGUMENTS,
    do_not_specialize_on_alignment=["query_start_ptr", "seq_lens_ptr"],
)
def divide_work_kernel(
    query_start_ptr, seq_lens_ptr, work_tiles_ptr, merges_ptr, prefixes_ptr, members_ptr,
    num_requests, num_tokens, min_query_len, max_query_len, tiles_per_wave, causal, decode_cost,
    longest_first,
    GROUP: tl.constexpr, WINDOW: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    MIN_SPLIT: tl.constexpr,
):  # fmt: skip
    """Write one pass's work tiles and merge records, with one program for each request.

    Each program computes its own prefix sums over the other requests, so none waits for another. A
    key of a request that is too short for this pass costs `decode_cost` times a key of this pass.
    """
    request = tl.program_id(0)
    batch = (query_start_ptr, seq_lens_ptr, num_requests, num_tokens, min_query_len, max_query_len)
    chunk = tl.arange(0, _CHUNK)
    costs, decode_keys = tl.zeros([_CHUNK], tl.int64), tl.zeros([_CHUNK], tl.float32)
    busy, kv_lens = tl.zeros([_CHUNK], tl.int32), tl.zeros([_CHUNK], tl.int32)
    all_tiles, busy_earlier = tl.zeros([_CHUNK], tl.int32), tl.zeros([_CHUNK], tl.int32)
    for base in range(0, num_requests + 1, _CHUNK):
        others = _measure_request(base + chunk, batch, prefixes_ptr, GROUP, WINDOW, BLOCK_M)
        costs += others[0].to(tl.int64) * others[1]
        decode_keys += tl.where((others[3] > 0) & (others[3] < min_query_len), others[1], 0)
        all_tiles += others[0]
        busy += tl.where(others[1] > 0, others[0], 0)
        busy_earlier += tl.where((others[1] > 0) & (base + chunk < request), others[0], 0)
        kv_lens = tl.maximum(kv_lens, tl.where(others[0] > 0, others[1], 0))
    total_cost, busy_tiles = tl.sum(costs), tl.sum(busy)
    share = 100
    if decode_cost > 0:
        own_cost = total_cost + _TILE_COST * tl.sum(all_tiles) + 1.0
        share = tl.ceil(100 * own_cost / (own_cost + tl.sum(decode_keys) * decode_cost))
        share = tl.minimum(share.to(tl.int32), 100)
        tiles_per_wave = tl.cdiv(tiles_per_wave * share, 100)
    tail_tiles = busy_tiles % tiles_per_wave
    unsplit = count_splits(tl.max(kv_lens), total_cost, tiles_per_wave, MIN_SPLIT) == 1
    wave_splits = tl.where(
        unsplit & (busy_tiles > tiles_per_wave), tiles_per_wave // tl.maximum(tail_tiles, 1), 1
    )
    balance = (total_cost, tiles_per_wave, busy_tiles - tail_tiles, wave_splits)

    tiles, kv_len, start, query_len, seq_len = _measure_request(
        request, batch, prefixes_ptr, GROUP, WINDOW, BLOCK_M
    )
    splits = _choose_splits(kv_len, tl.sum(busy_earlier), balance, MIN_SPLIT)
    first_work_tile, first_partial, first_merge, busy_seen = 0, 0, 0, 0
    for base in range(0, tl.where(longest_first != 0, num_requests, request), _CHUNK):
        others = _measure_request(base + chunk, batch, prefixes_ptr, GROUP, WINDOW, BLOCK_M)
        other_busy = tl.where(others[1] > 0, others[0], 0)
        other_busy_before = busy_seen + tl.cumsum(other_busy) - other_busy
        other_splits = _choose_splits(others[1], other_busy_before, balance, MIN_SPLIT)
        is_earlier, longer_by = base + chunk < request, others[1] // other_splits - kv_len // splits
        goes_first = tl.where((longest_first != 0) & (longer_by != 0), longer_by > 0, is_earlier)
        other_partials = other_splits + _load_prefix(base + chunk, num_requests, prefixes_ptr)[1]
        split_tiles = tl.where(is_earlier & (other_partials > 1), others[0], 0)
        first_work_tile += tl.sum(tl.where(goes_first, others[0] * other_splits, 0))
        first_partial += tl.sum(split_tiles * other_partials)
        first_merge += tl.sum(split_tiles)
        busy_seen += tl.sum(other_busy)

    prefix_len, prefix_splits, member = _load_prefix(request, num_requests, prefixes_ptr)
    context = seq_len - causal * query_len
    partials = prefix_splits + splits
    if members_ptr is not None:
        store_fields(members_ptr, member, prefix_splits > 0, (start, context, first_partial))
    for base in range(0, tiles * splits, _CHUNK):
        work_tile = base + chunk
        valid, split = work_tile < tiles * splits, work_tile % splits
        # A request's last query tile sees the most keys, so it starts first.
        first_row = (tiles - 1 - work_tile // splits) * BLOCK_M
        key_start, key_end = _split_key_range(
            first_row, query_len, seq_len, context, prefix_len, split, splits,
            GROUP, WINDOW, BLOCK_M, BLOCK_N,
        )  # fmt: skip
        partial = tl.where(partials > 1, first_partial + prefix_splits + work_tile, -1)
        fields = (start, query_len, first_row, partial, request, context, key_start, key_end)
        store_fields(work_tiles_ptr, first_work_tile + work_tile, valid, fields)
        merge = (start, query_len, first_row, partial - prefix_splits, partials)
        is_first_split = valid & (partials > 1) & (split == 0)
        store_fields(merges_ptr, first_merge + work_tile // splits, is_first_split, merge)

    if request == num_requests:
        tl.store(work_tiles_ptr, first_work_tile + tiles)
        tl.store(work_tiles_ptr + 1, 0)
        tl.store(work_tiles_ptr + 2, share)
        tl.store(merges_ptr, first_merge)
