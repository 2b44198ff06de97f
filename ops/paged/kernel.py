"""The attention kernel. A program computes one item of the plan for one KV head."""

import triton
import triton.language as tl

from vllm_plugin.ops.dependent_launch import follow_previous_kernel
from vllm_plugin.ops.paged.records import load_keys_of_item, load_tile
from vllm_plugin.ops.paged.softmax import (
    LOG2_E,
    LOWEST,
    normalise,
    online_softmax_update,
    soft_cap,
)


@triton.jit
def tile_rows(first_row, kv_head, query_len, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """Each row's query token within its request, its query head, and whether it exists."""
    row = first_row + tl.arange(0, ROWS)
    query = row // GROUP
    return query, kv_head * GROUP + row % GROUP, query < query_len


@triton.jit
def head_pointers(
    base_ptr, strides, token, head, exists, SIZE: tl.constexpr, COLUMNS: tl.constexpr
):  # fmt: skip
    """[rows, COLUMNS] pointers into a [tokens, heads, SIZE] tensor, and their mask."""
    column = tl.arange(0, COLUMNS)[None, :]
    offset = token.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
    return base_ptr + offset[:, None] + column, exists[:, None] & (column < SIZE)


@triton.jit
def _load_cached(
    cache_ptr, strides, block, offset, owned, SIZE: tl.constexpr, COLUMNS: tl.constexpr,
    MASKED: tl.constexpr,
):  # fmt: skip
    """[KEYS, COLUMNS]. What the request does not own may hold NaN, so it is never read."""
    column = tl.arange(0, COLUMNS)[None, :]
    within = offset.to(tl.int64)[:, None] * strides[1] + column
    pointers = cache_ptr + within + (block.to(tl.int64) * strides[0])[:, None]
    if MASKED:
        tile = tl.load(pointers, owned[:, None] & (column < SIZE), other=0.0)
    elif SIZE < COLUMNS:
        tile = tl.load(pointers, column < SIZE, other=0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def _attend(
    state, q, position, slopes, cache, loop_start, loop_end, key_start, key_end, clear, scale, softcap,
    BLOCK_SIZE: tl.constexpr, HEAD_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr, KEYS: tl.constexpr, K_COLUMNS: tl.constexpr, V_COLUMNS: tl.constexpr,
    MASK: tl.constexpr, CARRY: tl.constexpr,
):  # fmt: skip
    total, row_max, row_sum = state
    k_ptr, v_ptr, table_ptr, k_strides, v_strides = cache
    lane = tl.arange(0, KEYS)
    if CARRY:
        ahead = tl.load(table_ptr + (loop_start + lane) // BLOCK_SIZE, loop_start + lane < key_end, other=0)
    for base in range(loop_start, loop_end, KEYS):
        key = base + lane
        owned = key < key_end
        if CARRY:
            block = ahead
            ahead = tl.load(table_ptr + (key + KEYS) // BLOCK_SIZE, key + KEYS < key_end, other=0)
        elif MASK == 0:
            block = tl.load(table_ptr + key // BLOCK_SIZE)
        else:
            block = tl.load(table_ptr + key // BLOCK_SIZE, owned, other=0)
        if WINDOW is not None:
            owned &= key >= key_start
        offset = lane % BLOCK_SIZE if KEYS % BLOCK_SIZE == 0 else key % BLOCK_SIZE
        k = _load_cached(k_ptr, k_strides, block, offset, owned, HEAD_SIZE, K_COLUMNS, MASK != 0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")  # [ROWS, KEYS]

        to_base_2 = scale * LOG2_E
        if softcap is not None or slopes is not None:
            scores *= scale
            to_base_2 = LOG2_E
        if softcap is not None:
            scores = soft_cap(scores, softcap)
        if slopes is not None:
            scores += slopes[:, None] * (key[None, :] - position[:, None])
        if MASK != 0:
            if MASK == 1 or base < clear[0] or base + KEYS > clear[1]:
                visible = key[None, :] <= position[:, None]
                if WINDOW is not None:
                    visible &= key[None, :] > position[:, None] - WINDOW
                scores = tl.where(visible, scores, float("-inf"))

        weights, decay, row_max, row_sum = online_softmax_update(
            scores, to_base_2, row_max, row_sum
        )
        v = _load_cached(v_ptr, v_strides, block, offset, owned, VALUE_SIZE, V_COLUMNS, MASK != 0)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
    return total, row_max, row_sum


@triton.jit
def _page(cache_ptr, strides, table_ptr, base, key_end, BLOCK_SIZE: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, MASKED: tl.constexpr):
    lane = tl.arange(0, KEYS)
    key = base + lane
    block = tl.load(table_ptr + key // BLOCK_SIZE, key < key_end, other=0)
    return _load_cached(cache_ptr, strides, block, lane % BLOCK_SIZE, key < key_end, SIZE, SIZE, MASKED)


@triton.jit
def _skewed(state, q, position, cache, start, key_end, clear_end, scale,
    BLOCK_SIZE: tl.constexpr, D: tl.constexpr, KEYS: tl.constexpr, NARROW: tl.constexpr):
    total, row_max, row_sum = state
    k_ptr, v_ptr, table_ptr, k_strides, v_strides = cache
    lane = tl.arange(0, KEYS)
    k = _page(k_ptr, k_strides, table_ptr, start, key_end, BLOCK_SIZE, KEYS, D, True)
    scores = tl.dot(q, tl.trans(k))
    scores = tl.where((start + lane)[None, :] <= position[:, None], scores, float("-inf"))
    weights, decay, row_max, row_sum = online_softmax_update(scores, scale * LOG2_E, row_max, row_sum)
    if NARROW:
        weights = weights.to(q.dtype)
    for base in range(start + KEYS, key_end, KEYS):
        k = _page(k_ptr, k_strides, table_ptr, base, key_end, BLOCK_SIZE, KEYS, D, True)
        scores = tl.dot(q, tl.trans(k))
        if base + KEYS > clear_end:
            scores = tl.where((base + lane)[None, :] <= position[:, None], scores, float("-inf"))
        v = _page(v_ptr, v_strides, table_ptr, base - KEYS, key_end, BLOCK_SIZE, KEYS, D, False)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None])
        weights, decay, row_max, row_sum = online_softmax_update(scores, scale * LOG2_E, row_max, row_sum)
        if NARROW:
            weights = weights.to(q.dtype)
    v = _page(v_ptr, v_strides, table_ptr, (key_end - 1) // KEYS * KEYS, key_end, BLOCK_SIZE, KEYS, D, True)
    total = tl.dot(weights.to(v.dtype), v, total * decay[:, None])
    return total, row_max, row_sum


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["table_ptr"])
def attention_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, table_ptr, sinks_ptr, slopes_ptr,
    items_ptr, partials_ptr, log_sums_ptr, scale, softcap,
    q_strides, k_strides, v_strides, out_strides, table_stride,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, WINDOW: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, K_COLUMNS: tl.constexpr, V_COLUMNS: tl.constexpr,
    VARIANT: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    item, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    follow_previous_kernel(DEPENDENT)
    num_items = tl.load(items_ptr)
    first_token, query_len, first_row, slot = load_tile(items_ptr, item)
    request, context, key_start, key_end = load_keys_of_item(items_ptr, item)
    if item >= num_items:
        return

    query, head, exists = tile_rows(first_row, kv_head, query_len, GROUP, ROWS)
    q_ptrs, q_mask = head_pointers(
        q_ptr, q_strides, first_token + query, head, exists, HEAD_SIZE, K_COLUMNS
    )
    q = tl.load(q_ptrs, q_mask, other=0.0)  # [ROWS, K_COLUMNS]
    position = context + query
    slopes = None
    if slopes_ptr is not None:
        slopes = tl.load(slopes_ptr + head).to(tl.float32)
    cache = (
        k_ptr + kv_head.to(tl.int64) * k_strides[2],
        v_ptr + kv_head.to(tl.int64) * v_strides[2],
        table_ptr + request.to(tl.int64) * table_stride,
        k_strides,
        v_strides,
    )
    state = (
        tl.zeros([ROWS, V_COLUMNS], tl.float32),
        tl.full([ROWS], LOWEST, tl.float32),
        tl.zeros([ROWS], tl.float32),
    )
    # Every row of the tile sees the keys from clear_start to clear_end.
    clear_start = 0
    if WINDOW is not None:
        clear_start = context + (first_row + ROWS - 1) // GROUP - WINDOW + 1
    clear_end = context + first_row // GROUP + 1
    clear = (clear_start, clear_end)
    loop_start = key_start // KEYS * KEYS
    CARRY: tl.constexpr = VARIANT // 10
    if VARIANT == 3 or VARIANT == 4:
        state = _skewed(state, q, position, cache, loop_start, key_end, clear_end, scale, BLOCK_SIZE, HEAD_SIZE, KEYS, VARIANT == 4)
    elif VARIANT % 10 == 0:
        middle = tl.maximum(tl.minimum(clear_end, key_end) // KEYS * KEYS, loop_start)
        state = _attend(state, q, position, slopes, cache, loop_start, middle, key_start, key_end, clear, scale, softcap,
            BLOCK_SIZE, HEAD_SIZE, VALUE_SIZE, WINDOW, KEYS, K_COLUMNS, V_COLUMNS, 0, CARRY)
        state = _attend(state, q, position, slopes, cache, middle, key_end, key_start, key_end, clear, scale, softcap,
            BLOCK_SIZE, HEAD_SIZE, VALUE_SIZE, WINDOW, KEYS, K_COLUMNS, V_COLUMNS, 1, CARRY)
    else:
        state = _attend(state, q, position, slopes, cache, loop_start, key_end, key_start, key_end, clear, scale, softcap,
            BLOCK_SIZE, HEAD_SIZE, VALUE_SIZE, WINDOW, KEYS, K_COLUMNS, V_COLUMNS, VARIANT % 10, CARRY)
    total, row_max, row_sum = state

    if slot < 0:
        out_ptrs, out_mask = head_pointers(
            out_ptr, out_strides, first_token + query, head, exists, VALUE_SIZE, V_COLUMNS
        )
        tl.store(out_ptrs, normalise(total, row_max, row_sum, sinks_ptr, head), out_mask)
    else:
        row = (slot * KV_HEADS + kv_head) * ROWS + tl.arange(0, ROWS)
        column = tl.arange(0, V_COLUMNS)[None, :]
        partial = normalise(total, row_max, row_sum, None, head)
        mask = exists[:, None] & (column < VALUE_SIZE)
        tl.store(partials_ptr + row[:, None] * VALUE_SIZE + column, partial, mask)
        tl.store(log_sums_ptr + row, row_max + tl.log2(row_sum), exists)
