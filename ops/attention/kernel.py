"""The attention kernel. A program computes one item of the plan for one KV head."""

from typing import NamedTuple

import triton
import triton.language as tl

from vllm_plugin.ops.attention.records import load_count, load_fields
from vllm_plugin.ops.attention.rows import (
    finish_rows,
    head_pointers,
    round_rows,
    store_part,
    tile_rows,
)
from vllm_plugin.ops.attention.softmax import LOG2_E, LOWEST, online_softmax_update, soft_cap
from vllm_plugin.ops.fp8 import fit_to_fp16, load_scale, widen, widen_half
from vllm_plugin.ops.pdl import follow_or_run_alongside


class Constants(NamedTuple):
    """All that is compiled into the kernel."""

    kv_heads: int
    group: int
    head_size: int
    value_size: int
    window: int | None
    block_size: int
    k_block_stride: int
    k_token_stride: int
    v_block_stride: int
    v_token_stride: int
    rows: int
    keys: int
    k_columns: int
    v_columns: int
    lookahead: bool
    unmasked_loop: bool
    native_fp8: bool
    latent: bool
    rest_size: int
    rest_columns: int
    rest_block_stride: int
    rest_token_stride: int
    slot_rows: int
    value_pairs: bool = False  # FP8 values are read two at a time, and summed in two halves
    paired_scales: bool = False  # of a rounded result: one for two heads


@triton.jit
def _load_blocks(table_ptr, first_key, key_end, C: tl.constexpr):
    """The block of each of a turn's keys: one number where a block holds whole turns."""
    key = first_key
    if C.block_size % C.keys != 0:
        key += tl.arange(0, C.keys)[:, None]
    return tl.load(table_ptr + key // C.block_size, key < key_end, other=0)


@triton.jit
def _load_cached(
    cache_ptr, block, offset, owned, BLOCK_STRIDE: tl.constexpr, TOKEN_STRIDE: tl.constexpr,
    SIZE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """[keys, COLUMNS]. What the request does not own may hold NaN, so it is never read."""
    column = tl.arange(0, COLUMNS)[None, :]
    pointers = cache_ptr + block.to(tl.int64) * BLOCK_STRIDE
    pointers += offset.to(tl.int64) * TOKEN_STRIDE + column
    if owned is not None:
        tile = tl.load(pointers, owned & (column < SIZE), other=0)
    elif SIZE < COLUMNS:
        tile = tl.load(pointers, column < SIZE, other=0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def _attend(
    state, q, cache, start, end, position, scale, softcap, slopes, q_scales,
    C: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Take in the keys from start to end. Unless MASKED, they are whole turns that all rows see."""
    total, row_max, row_sum = state
    k_ptr, v_ptr, table_ptr = cache[:3]
    in_turn = tl.arange(0, C.keys)
    first_key = start // C.keys * C.keys
    if C.lookahead:
        next_block = _load_blocks(table_ptr, first_key, end, C)
    for base in range(first_key, tl.where(start < end, end, first_key), C.keys):
        if C.lookahead:
            block, next_block = next_block, _load_blocks(table_ptr, base + C.keys, end, C)
        else:
            block = _load_blocks(table_ptr, base, end, C)
        key = base + in_turn
        if C.keys % C.block_size == 0:
            offset = in_turn[:, None] % C.block_size
        elif C.block_size % C.keys == 0:
            offset = base % C.block_size + in_turn[:, None]
        else:
            offset = key[:, None] % C.block_size
        owned = None
        if MASKED:
            owned = key[:, None] < end
            if C.window is not None:
                owned &= key[:, None] >= start
        k = _load_cached(
            k_ptr, block, offset, owned,
            C.k_block_stride, C.k_token_stride, C.head_size, C.k_columns,
        )  # fmt: skip
        k = widen(k, q[0].dtype, C.native_fp8)
        scores = tl.dot(q[0], tl.trans(k), input_precision="ieee")  # [rows, keys]
        if C.rest_size:
            k_rest = _load_cached(
                cache[3], block, offset, owned,
                C.rest_block_stride, C.rest_token_stride, C.rest_size, C.rest_columns,
            )  # fmt: skip
            k_rest = widen(k_rest, k.dtype, C.native_fp8)
            scores = tl.dot(q[1], tl.trans(k_rest), scores, input_precision="ieee")
        if q_scales is not None:
            scores *= q_scales[:, None]

        to_base_2 = scale * LOG2_E
        if softcap is not None or slopes is not None:
            scores *= scale
            to_base_2 = LOG2_E
        if softcap is not None:
            scores = soft_cap(scores, softcap)
        if slopes is not None:
            scores += slopes[:, None] * (key[None, :] - position[:, None])
        if MASKED:
            visible = key[None, :] <= position[:, None]
            if C.window is not None:
                visible &= key[None, :] > position[:, None] - C.window
            scores = tl.where(visible, scores, float("-inf"))

        weights, decay, row_max, row_sum = online_softmax_update(
            scores, to_base_2, row_max, row_sum
        )
        if C.latent:
            v = k
        elif C.value_pairs:
            v = _load_cached(
                v_ptr.to(tl.pointer_type(tl.uint16)), block, offset, owned,
                C.v_block_stride // 2, C.v_token_stride // 2, C.value_size // 2, C.v_columns // 2,
            )  # fmt: skip
        else:
            v = _load_cached(
                v_ptr, block, offset, owned,
                C.v_block_stride, C.v_token_stride, C.value_size, C.v_columns,
            )  # fmt: skip
            v = widen(v, k.dtype, C.native_fp8)
        weights = weights.to(k.dtype)
        if C.value_pairs:
            total = (
                tl.dot(weights, widen_half(v, 0, C.native_fp8), total[0] * decay[:, None]),
                tl.dot(weights, widen_half(v, 1, C.native_fp8), total[1] * decay[:, None]),
            )
        else:
            total = tl.dot(weights, v, total * decay[:, None], input_precision="ieee")
    return total, row_max, row_sum


@triton.jit(
    do_not_specialize=["table_stride", "alongside"],
    do_not_specialize_on_alignment=["table_ptr", "out_log_sums_ptr", "out_scales_ptr"],
)
def attention_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, table_ptr, sinks_ptr, slopes_ptr, out_log_sums_ptr,
    out_scales_ptr, items_ptr, partials_ptr, log_sums_ptr, scale, softcap, k_scale, v_scale,
    q_strides, out_strides, k_head_stride, v_head_stride, table_stride,
    q_rest_ptr, k_rest_ptr, q_rest_strides, k_rest_head_stride, members_ptr, alongside,
    C: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """With `members_ptr`, the items are those of shared prefixes."""
    index, kv_head = tl.program_id(0) // C.kv_heads, tl.program_id(0) % C.kv_heads
    has_work = index < load_count(items_ptr)
    item = load_fields(items_ptr, index, 8)
    follow_or_run_alongside(has_work, alongside, DEPENDENT)
    if not has_work:
        return

    first_token, query_len, first_row, slot, request, context, start, end = item
    row, column = tl.arange(0, C.rows), tl.arange(0, C.k_columns)
    query, head, exists = tile_rows(first_row + row, kv_head, query_len, C.group)
    token, position = first_token + query, context + query
    if members_ptr is not None:
        member = first_token + tl.minimum(query, query_len - 1)
        token, position, first_slot = load_fields(members_ptr, member, 3)
    q_ptrs, q_mask = head_pointers(q_ptr, q_strides, token, head, exists, column, C.head_size)
    q = (tl.load(q_ptrs, q_mask, other=0.0),)  # [rows, k_columns]
    if C.window is None and slopes_ptr is None:
        position = tl.minimum(position, end - 1)  # Without causality it is past the last key.
    if k_scale is not None:
        scale *= load_scale(k_scale)
    slopes = None
    if slopes_ptr is not None:
        slopes = tl.load(slopes_ptr + head).to(tl.float32)
    cache = (
        k_ptr + kv_head.to(tl.int64) * k_head_stride,
        v_ptr + kv_head.to(tl.int64) * v_head_stride,
        table_ptr + request.to(tl.int64) * table_stride,
    )
    if C.rest_size:
        column = tl.arange(0, C.rest_columns)
        rest_ptrs, rest_mask = head_pointers(
            q_rest_ptr, q_rest_strides, token, head, exists, column, C.rest_size
        )
        q += (tl.load(rest_ptrs, rest_mask, other=0.0),)  # type: ignore[assignment]
        cache += (k_rest_ptr + kv_head.to(tl.int64) * k_rest_head_stride,)  # type: ignore[assignment]
    q_scales = None
    if k_ptr.dtype.element_ty == tl.uint8 and q[0].dtype == tl.bfloat16:
        q, q_scales = fit_to_fp16(q)
    total = tl.full([C.rows, C.v_columns // (1 + C.value_pairs)], 0.0, tl.float32)
    state = (
        (total, total) if C.value_pairs else total,
        tl.full([C.rows], LOWEST, tl.float32),
        tl.full([C.rows], 0.0, tl.float32),
    )

    if C.unmasked_loop:
        if C.window is not None:
            last_position = context + (first_row + C.rows - 1) // C.group
            edge = tl.cdiv(tl.maximum(last_position - C.window + 1, start), C.keys) * C.keys
            edge = tl.minimum(edge, end)
            state = _attend(
                state, q, cache, start, edge, position, scale, softcap, slopes, q_scales, C, True
            )
            start = edge
        first_position = context + first_row // C.group
        edge = tl.maximum(tl.minimum(first_position + 1, end) // C.keys * C.keys, start)
        state = _attend(
            state, q, cache, start, edge, position, scale, softcap, slopes, q_scales, C, False
        )
        start = edge
    MASKED: tl.constexpr = members_ptr is None  # A prefix is whole turns that every row sees.
    state = _attend(
        state, q, cache, start, end, position, scale, softcap, slopes, q_scales, C, MASKED
    )
    if C.value_pairs:
        state = (tl.interleave(state[0][0], state[0][1]), state[1], state[2])
    if v_scale is not None:
        state = (state[0] * load_scale(v_scale), state[1], state[2])

    column = tl.arange(0, C.v_columns)
    if members_ptr is not None:
        scratch_row = (first_slot + slot) * C.kv_heads * C.group + head
        store_part(state, partials_ptr, log_sums_ptr, scratch_row, exists, column, C.value_size)
    elif slot < 0:
        ptrs, mask = head_pointers(out_ptr, out_strides, token, head, exists, column, C.value_size)
        HEADS: tl.constexpr = C.kv_heads * C.group
        out = finish_rows(
            state, ptrs, mask, out_log_sums_ptr, sinks_ptr, token, head, exists, HEADS
        )
        out = round_rows(out, out_scales_ptr, row, token, head, exists, HEADS, C.paired_scales)
        tl.store(ptrs, out, mask)
    else:
        scratch_row = (slot * C.kv_heads + kv_head) * C.slot_rows + row
        store_part(state, partials_ptr, log_sums_ptr, scratch_row, exists, column, C.value_size)
