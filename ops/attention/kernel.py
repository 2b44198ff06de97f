"""The portable attention kernel. A program computes one work tile for one KV head."""

from typing import NamedTuple

import triton
import triton.language as tl

from vllm_plugin.ops.attention.records import load_count, load_fields
from vllm_plugin.ops.attention.rows import (
    as_multiples_of_8,
    finalise_rows,
    head_pointers,
    quantise_rows,
    store_partial,
    unpack_rows,
)
from vllm_plugin.ops.attention.softmax import LOG2_E, MAX_INIT, online_softmax_update, soft_cap
from vllm_plugin.ops.fp8 import fit_to_fp16, load_scale, upcast_fp8, upcast_half
from vllm_plugin.ops.pdl import pdl_wait_or_overlap


class Constants(NamedTuple):
    """The kernel's compile-time parameters."""

    kv_heads: int
    group: int  # query heads for each KV head
    head_size: int
    value_size: int
    window: int | None
    block_size: int  # tokens in a block of the KV cache
    k_block_stride: int
    k_token_stride: int
    v_block_stride: int
    v_token_stride: int
    block_m: int  # rows of a query tile
    block_n: int  # keys in a K/V step
    block_d: int  # head_size, padded
    block_dv: int  # value_size, padded
    lookahead: bool
    unmasked_loop: bool
    native_fp8: bool
    absorbed: bool  # absorbed MLA: the keys are also the values
    # A key's second part: MLA's rope channels, or the last 64 channels of a head of 192.
    rope_size: int
    block_d_rope: int
    rope_block_stride: int
    rope_token_stride: int
    partial_rows: int  # rows of one split-KV partial
    value_pairs: bool = False  # FP8 values load in 16-bit pairs, into two accumulators
    paired_scales: bool = False  # A quantised output has one scale for two heads.
    strides_of_8: bool = False  # The strides of q, the output and the cache's heads are multiples.
    block_d_tail: int = 0  # In the Gluon kernel, a second tile for the channels past block_d
    tma: bool = False  # The Gluon kernel has descriptors of the caches, for its whole steps.


@triton.jit
def _load_block_ids(table_ptr, first_key, key_end, C: tl.constexpr):
    """Load the block id of each key in a K/V step, or one id where a block holds whole steps."""
    key = first_key
    if C.block_size % C.block_n != 0:
        key += tl.arange(0, C.block_n)[:, None]
    return tl.load(table_ptr + key // C.block_size, key < key_end, other=0)


@triton.jit
def _load_kv_tile(
    cache_ptr, block, offset, in_range, BLOCK_STRIDE: tl.constexpr, TOKEN_STRIDE: tl.constexpr,
    SIZE: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Load a [block_n, BLOCK_D] tile from the paged cache.

    Slots outside the request may hold NaN, so `in_range` masks the load itself.
    """
    column = tl.arange(0, BLOCK_D)[None, :]
    pointers = cache_ptr + block.to(tl.int64) * BLOCK_STRIDE
    pointers += offset.to(tl.int64) * TOKEN_STRIDE + column
    if in_range is not None:
        tile = tl.load(pointers, in_range & (column < SIZE), other=0)
    elif SIZE < BLOCK_D:
        tile = tl.load(pointers, column < SIZE, other=0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def _attend_to_keys(
    state, q, cache, start, end, position, scale, softcap, slopes, q_scales,
    C: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Run the online softmax over the keys from `start` to `end`, block_n in each K/V step.

    Unless MASKED, the range must be whole steps that every row sees.
    """
    acc, row_max, row_sum = state
    k_ptr, v_ptr, table_ptr = cache[:3]
    offs_n = tl.arange(0, C.block_n)
    first_key = start // C.block_n * C.block_n
    if C.lookahead:
        next_block = _load_block_ids(table_ptr, first_key, end, C)
    for start_n in range(first_key, tl.where(start < end, end, first_key), C.block_n):
        if C.lookahead:
            block, next_block = next_block, _load_block_ids(table_ptr, start_n + C.block_n, end, C)
        else:
            block = _load_block_ids(table_ptr, start_n, end, C)
        key = start_n + offs_n
        if C.block_n % C.block_size == 0:
            offset = offs_n[:, None] % C.block_size
        elif C.block_size % C.block_n == 0:
            offset = start_n % C.block_size + offs_n[:, None]
        else:
            offset = key[:, None] % C.block_size
        in_range = None
        if MASKED:
            in_range = key[:, None] < end
            if C.window is not None:
                in_range &= key[:, None] >= start
        k = _load_kv_tile(
            k_ptr, block, offset, in_range,
            C.k_block_stride, C.k_token_stride, C.head_size, C.block_d,
        )  # fmt: skip
        k = upcast_fp8(k, q[0].dtype, C.native_fp8)
        scores = tl.dot(q[0], tl.trans(k), input_precision="ieee")  # [block_m, block_n]
        if C.rope_size:
            k_rope = _load_kv_tile(
                cache[3], block, offset, in_range,
                C.rope_block_stride, C.rope_token_stride, C.rope_size, C.block_d_rope,
            )  # fmt: skip
            k_rope = upcast_fp8(k_rope, k.dtype, C.native_fp8)
            scores = tl.dot(q[1], tl.trans(k_rope), scores, input_precision="ieee")
        if q_scales is not None:
            scores *= q_scales[:, None]

        scale_log2 = scale * LOG2_E
        if softcap is not None or slopes is not None:
            scores *= scale
            scale_log2 = LOG2_E
        if softcap is not None:
            scores = soft_cap(scores, softcap)
        if slopes is not None:
            scores += slopes[:, None] * (key[None, :] - position[:, None])
        if MASKED:
            visible = key[None, :] <= position[:, None]
            if C.window is not None:
                visible &= key[None, :] > position[:, None] - C.window
            scores = tl.where(visible, scores, float("-inf"))

        probs, rescale, row_max, row_sum = online_softmax_update(
            scores, scale_log2, row_max, row_sum
        )
        if C.absorbed:
            v = k
        elif C.value_pairs:
            v = _load_kv_tile(
                v_ptr.to(tl.pointer_type(tl.uint16)), block, offset, in_range,
                C.v_block_stride // 2, C.v_token_stride // 2, C.value_size // 2, C.block_dv // 2,
            )  # fmt: skip
        else:
            v = _load_kv_tile(
                v_ptr, block, offset, in_range,
                C.v_block_stride, C.v_token_stride, C.value_size, C.block_dv,
            )  # fmt: skip
            v = upcast_fp8(v, k.dtype, C.native_fp8)
        probs = probs.to(k.dtype)
        if C.value_pairs:
            acc = (
                tl.dot(probs, upcast_half(v, 0, C.native_fp8), acc[0] * rescale[:, None]),
                tl.dot(probs, upcast_half(v, 1, C.native_fp8), acc[1] * rescale[:, None]),
            )
        else:
            acc = tl.dot(probs, v, acc * rescale[:, None], input_precision="ieee")
    return acc, row_max, row_sum


@triton.jit(
    do_not_specialize=["table_stride", "overlap"],
    do_not_specialize_on_alignment=["table_ptr", "lse_ptr", "out_scales_ptr"],
)
def attention_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, table_ptr, sinks_ptr, slopes_ptr, lse_ptr,
    out_scales_ptr, work_tiles_ptr, partials_ptr, partial_lse_ptr, scale, softcap, k_scale, v_scale,
    q_strides, out_strides, k_head_stride, v_head_stride, table_stride,
    q_rope_ptr, k_rope_ptr, q_rope_strides, k_rope_head_stride, members_ptr, overlap,
    C: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Compute one work tile for one KV head, and store its output or its split-KV partial.

    With `members_ptr`, the work tiles are the shared prefixes of cascade attention. With `overlap`,
    the kernel skips the PDL wait for the pass before it.
    """
    index, kv_head = tl.program_id(0) // C.kv_heads, tl.program_id(0) % C.kv_heads
    has_work = index < load_count(work_tiles_ptr)
    work_tile = load_fields(work_tiles_ptr, index, 8)
    pdl_wait_or_overlap(has_work, overlap, USE_PDL)
    if not has_work:
        return

    if C.strides_of_8:
        q_strides, out_strides = as_multiples_of_8(q_strides), as_multiples_of_8(out_strides)
        k_head_stride, v_head_stride = as_multiples_of_8((k_head_stride, v_head_stride))
    first_token, query_len, first_row, partial, request, context, start, end = work_tile
    row, column = tl.arange(0, C.block_m), tl.arange(0, C.block_d)
    query, head, valid = unpack_rows(first_row + row, kv_head, query_len, C.group)
    token, position = first_token + query, context + query
    if members_ptr is not None:
        member = first_token + tl.minimum(query, query_len - 1)
        token, position, first_partial = load_fields(members_ptr, member, 3)
    q_ptrs, q_mask = head_pointers(q_ptr, q_strides, token, head, valid, column, C.head_size)
    q = (tl.load(q_ptrs, q_mask, other=0.0),)  # [block_m, block_d]
    if C.window is None and slopes_ptr is None:
        position = tl.minimum(position, end - 1)  # A non-causal one is past the last key.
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
    if C.rope_size:
        column = tl.arange(0, C.block_d_rope)
        rope_ptrs, rope_mask = head_pointers(
            q_rope_ptr, q_rope_strides, token, head, valid, column, C.rope_size
        )
        q += (tl.load(rope_ptrs, rope_mask, other=0.0),)  # type: ignore[assignment]
        cache += (k_rope_ptr + kv_head.to(tl.int64) * k_rope_head_stride,)  # type: ignore[assignment]
    q_scales = None
    if k_ptr.dtype.element_ty == tl.uint8 and q[0].dtype == tl.bfloat16:
        q, q_scales = fit_to_fp16(q)
    acc = tl.full([C.block_m, C.block_dv // (1 + C.value_pairs)], 0.0, tl.float32)
    state = (
        (acc, acc) if C.value_pairs else acc,
        tl.full([C.block_m], MAX_INIT, tl.float32),
        tl.full([C.block_m], 0.0, tl.float32),
    )

    if C.unmasked_loop:
        if C.window is not None:
            last_position = context + (first_row + C.block_m - 1) // C.group
            bound = tl.cdiv(tl.maximum(last_position - C.window + 1, start), C.block_n) * C.block_n
            bound = tl.minimum(bound, end)
            state = _attend_to_keys(
                state, q, cache, start, bound, position, scale, softcap, slopes, q_scales, C, True
            )
            start = bound
        first_position = context + first_row // C.group
        bound = tl.maximum(tl.minimum(first_position + 1, end) // C.block_n * C.block_n, start)
        state = _attend_to_keys(
            state, q, cache, start, bound, position, scale, softcap, slopes, q_scales, C, False
        )
        start = bound
    MASKED: tl.constexpr = members_ptr is None  # Every row sees all of a shared prefix's steps.
    state = _attend_to_keys(
        state, q, cache, start, end, position, scale, softcap, slopes, q_scales, C, MASKED
    )
    if C.value_pairs:
        state = (tl.interleave(state[0][0], state[0][1]), state[1], state[2])
    if v_scale is not None:
        state = (state[0] * load_scale(v_scale), state[1], state[2])

    column = tl.arange(0, C.block_dv)
    if members_ptr is not None:
        scratch_row = (first_partial + partial) * C.kv_heads * C.group + head
        store_partial(
            state, partials_ptr, partial_lse_ptr, scratch_row, valid, column, C.value_size
        )
    elif partial < 0:
        ptrs, mask = head_pointers(out_ptr, out_strides, token, head, valid, column, C.value_size)
        HEADS: tl.constexpr = C.kv_heads * C.group
        out = finalise_rows(state, ptrs, mask, lse_ptr, sinks_ptr, token, head, valid, HEADS)
        out = quantise_rows(out, out_scales_ptr, row, token, head, valid, HEADS, C.paired_scales)
        tl.store(ptrs, out, mask)
    else:
        scratch_row = (partial * C.kv_heads + kv_head) * C.partial_rows + row
        store_partial(
            state, partials_ptr, partial_lse_ptr, scratch_row, valid, column, C.value_size
        )
