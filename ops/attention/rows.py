"""A tile's rows: where their queries are, and how their results are stored.

Indices come as arguments, since Gluon's need a layout, and its kernels share these steps.
"""

import triton
import triton.language as tl

from vllm_plugin.ops.attention.softmax import LOG2_E, LOWEST, normalise, online_softmax_update
from vllm_plugin.ops.fp8 import scale_to_fit, to_codes


@triton.jit
def tile_rows(row, kv_head, query_len, GROUP: tl.constexpr):
    """Each row's query token within its request, its query head, and whether it exists."""
    query = row // GROUP
    return query, kv_head * GROUP + row % GROUP, query < query_len


@triton.jit
def head_pointers(base_ptr, strides, token, head, exists, column, SIZE: tl.constexpr):
    """[rows, columns] pointers into a [tokens, heads, SIZE] tensor, and their mask."""
    offset = token.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
    return base_ptr + offset[:, None] + column[None, :], exists[:, None] & (column[None, :] < SIZE)


@triton.jit
def finish_rows(
    state, out_ptrs, mask, log_sums_ptr, sinks_ptr, token, head, exists, HEADS: tl.constexpr
):  # fmt: skip
    """What to store at `out_ptrs`. With log-sums, the rows join what is already there."""
    total, row_max, row_sum = state
    if log_sums_ptr is not None:
        log_sums_ptr += token.to(tl.int64) * HEADS + head
        log_sum = tl.load(log_sums_ptr, exists, other=float("-inf")) * LOG2_E
        earlier = tl.load(out_ptrs, mask & (log_sum > LOWEST)[:, None], other=0.0)
        weight, decay, row_max, row_sum = online_softmax_update(
            log_sum[:, None], 1.0, row_max, row_sum
        )
        total = total * decay[:, None] + weight * earlier.to(tl.float32)
        tl.debug_barrier()  # Several threads read each log-sum, and one writes it.
        tl.store(log_sums_ptr, (row_max + tl.log2(row_sum)) / LOG2_E, exists)
    return normalise(total, row_max, row_sum, sinks_ptr, head)


@triton.jit
def round_rows(
    out, scales_ptr, row, token, head, exists, HEADS: tl.constexpr, PAIRED: tl.constexpr
):
    """With `scales_ptr`, whole rows become FP8 codes, and each one's scale is stored.

    If PAIRED, two neighbouring rows are two heads of a token, and share one.
    """
    if scales_ptr is not None:
        largest = tl.max(tl.abs(out), axis=1)
        if PAIRED:
            largest = tl.maximum(largest, tl.gather(largest, (row ^ 1) % out.shape[0], 0))
            head //= 2
        scale = scale_to_fit(largest)
        tl.store(scales_ptr + token.to(tl.int64) * (HEADS // (1 + PAIRED)) + head, scale, exists)
        out = to_codes(out, scale[:, None])
    return out


@triton.jit
def store_part(state, partials_ptr, log_sums_ptr, row, exists, column, SIZE: tl.constexpr):
    """One part of a split tile, at these rows of the scratch."""
    total, row_max, row_sum = state
    partial = normalise(total, row_max, row_sum, None, None)
    mask = exists[:, None] & (column[None, :] < SIZE)
    tl.store(partials_ptr + row[:, None] * SIZE + column[None, :], partial, mask)
    tl.store(log_sums_ptr + row, row_max + tl.log2(row_sum), exists)
