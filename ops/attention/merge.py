"""The merge kernel: joins the parts of a split tile, weighted by their log-sum-exp."""

import triton
import triton.language as tl

from vllm_plugin.ops.attention.records import load_count, load_fields
from vllm_plugin.ops.attention.rows import finish_rows, head_pointers, round_rows, tile_rows
from vllm_plugin.ops.attention.softmax import LOWEST, online_softmax_update
from vllm_plugin.ops.pdl import follow_if_needed


@triton.jit(do_not_specialize_on_alignment=["out_log_sums_ptr", "out_scales_ptr"])
def merge_kernel(
    out_ptr, out_log_sums_ptr, out_scales_ptr, sinks_ptr,
    merges_ptr, partials_ptr, log_sums_ptr, out_strides,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, VALUE_SIZE: tl.constexpr,
    SLOT_ROWS: tl.constexpr, ROWS: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr,
    PAIRED_SCALES: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """The grid is (ROWS by COLUMNS of a tile, KV head, merge record)."""
    ACROSS: tl.constexpr = (VALUE_SIZE + COLUMNS - 1) // COLUMNS
    skipped_rows, first_column = (
        tl.program_id(0) // ACROSS * ROWS,
        tl.program_id(0) % ACROSS * COLUMNS,
    )
    kv_head, merge = tl.program_id(1), tl.program_id(2)
    first_token, query_len, first_row, first_slot, parts = load_fields(merges_ptr, merge, 5)
    has_work = merge < load_count(merges_ptr)
    has_work &= first_row + skipped_rows < query_len * GROUP
    follow_if_needed(has_work, DEPENDENT)
    if not has_work:
        return

    in_tile, column = skipped_rows + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)
    query, head, exists = tile_rows(first_row + in_tile, kv_head, query_len, GROUP)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    row_max = tl.full([ROWS], LOWEST, tl.float32)
    row_sum = tl.zeros([ROWS], tl.float32)
    for base in range(0, parts, PARTS):
        part = base + tl.arange(0, PARTS)[None, :]
        row = ((first_slot + part) * KV_HEADS + kv_head) * SLOT_ROWS + in_tile[:, None]
        mask = exists[:, None] & (part < parts)
        log_sums = tl.load(log_sums_ptr + row, mask, other=float("-inf"))
        partials = tl.load(  # [ROWS, PARTS, COLUMNS]
            partials_ptr + row[:, :, None] * VALUE_SIZE + column[None, None, :],
            mask[:, :, None] & (column[None, None, :] < VALUE_SIZE),
            other=0.0,
        )
        weights, decay, row_max, row_sum = online_softmax_update(log_sums, 1.0, row_max, row_sum)
        total = total * decay[:, None] + tl.sum(weights[:, :, None] * partials, axis=1)

    token, state = first_token + query, (total, row_max, row_sum)
    ptrs, stored = head_pointers(out_ptr, out_strides, token, head, exists, column, VALUE_SIZE)
    HEADS: tl.constexpr = KV_HEADS * GROUP
    out = finish_rows(state, ptrs, stored, out_log_sums_ptr, sinks_ptr, token, head, exists, HEADS)
    out = round_rows(out, out_scales_ptr, in_tile, token, head, exists, HEADS, PAIRED_SCALES)
    tl.store(ptrs, out, stored)
