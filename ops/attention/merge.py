"""The merge kernel: the reduction of split-KV attention."""

import triton
import triton.language as tl

from vllm_plugin.ops.attention.records import load_count, load_fields
from vllm_plugin.ops.attention.rows import finalise_rows, head_pointers, quantise_rows, unpack_rows
from vllm_plugin.ops.attention.softmax import MAX_INIT, online_softmax_update
from vllm_plugin.ops.pdl import pdl_trigger, pdl_wait_if_work


@triton.jit(
    do_not_specialize=["is_last"], do_not_specialize_on_alignment=["lse_ptr", "out_scales_ptr"]
)
def merge_kernel(
    out_ptr, lse_ptr, out_scales_ptr, sinks_ptr,
    merges_ptr, partials_ptr, partial_lse_ptr, out_strides, is_last,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, VALUE_SIZE: tl.constexpr,
    PARTIAL_ROWS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
    BLOCK_DV: tl.constexpr, PAIRED_SCALES: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Reduce a query tile's partials, weighted by their LSE, and store the output.

    The grid is (BLOCK_M by BLOCK_DV piece of the query tile, KV head, merge record). Unless it
    `is_last`, another pass's merge follows, which then waits beside it.
    """
    COLUMN_TILES: tl.constexpr = (VALUE_SIZE + BLOCK_DV - 1) // BLOCK_DV
    row_offset, first_column = (
        tl.program_id(0) // COLUMN_TILES * BLOCK_M,
        tl.program_id(0) % COLUMN_TILES * BLOCK_DV,
    )
    kv_head, merge = tl.program_id(1), tl.program_id(2)
    first_token, query_len, first_row, first_partial, splits = load_fields(merges_ptr, merge, 5)
    has_work = merge < load_count(merges_ptr)
    has_work &= first_row + row_offset < query_len * GROUP
    if is_last == 0:
        pdl_trigger(USE_PDL)
    pdl_wait_if_work(has_work, USE_PDL)
    if not has_work:
        return

    in_tile, column = row_offset + tl.arange(0, BLOCK_M), first_column + tl.arange(0, BLOCK_DV)
    query, head, valid = unpack_rows(first_row + in_tile, kv_head, query_len, GROUP)
    acc = tl.zeros([BLOCK_M, BLOCK_DV], tl.float32)
    row_max = tl.full([BLOCK_M], MAX_INIT, tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    for base in range(0, splits, BLOCK_SPLITS):
        split = base + tl.arange(0, BLOCK_SPLITS)[None, :]
        row = ((first_partial + split) * KV_HEADS + kv_head) * PARTIAL_ROWS + in_tile[:, None]
        mask = valid[:, None] & (split < splits)
        lse = tl.load(partial_lse_ptr + row, mask, other=float("-inf"))
        partials = tl.load(  # [BLOCK_M, BLOCK_SPLITS, BLOCK_DV]
            partials_ptr + row[:, :, None] * VALUE_SIZE + column[None, None, :],
            mask[:, :, None] & (column[None, None, :] < VALUE_SIZE),
            other=0.0,
        )
        weights, rescale, row_max, row_sum = online_softmax_update(lse, 1.0, row_max, row_sum)
        acc = acc * rescale[:, None] + tl.sum(weights[:, :, None] * partials, axis=1)

    token, state = first_token + query, (acc, row_max, row_sum)
    ptrs, out_mask = head_pointers(out_ptr, out_strides, token, head, valid, column, VALUE_SIZE)
    HEADS: tl.constexpr = KV_HEADS * GROUP
    out = finalise_rows(state, ptrs, out_mask, lse_ptr, sinks_ptr, token, head, valid, HEADS)
    out = quantise_rows(out, out_scales_ptr, in_tile, token, head, valid, HEADS, PAIRED_SCALES)
    tl.store(ptrs, out, out_mask)
