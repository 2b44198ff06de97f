"""Addressing of a query tile's rows, and the epilogue that stores them.

Indices are arguments because the Gluon kernels share these functions, and their indices need a
layout.
"""

import triton
import triton.language as tl

from vllm_plugin.ops.attention.softmax import LOG2_E, MAX_INIT, normalise, online_softmax_update
from vllm_plugin.ops.fp8 import scale_to_fit, to_codes


@triton.jit
def unpack_rows(row, kv_head, query_len, GROUP: tl.constexpr):
    """Return each row's query token within its request, its query head, and whether it is valid."""
    query = row // GROUP
    return query, kv_head * GROUP + row % GROUP, query < query_len


@triton.jit
def as_multiples_of_8(strides):
    """Return strides that are multiples of 8 unchanged, in a form from which the compiler sees it.

    Triton itself notes only multiples of 16, and would read a head of 72 one channel at a time.
    """
    return strides[0] // 8 * 8, strides[1] // 8 * 8


@triton.jit
def head_pointers(base_ptr, strides, token, head, valid, column, SIZE: tl.constexpr):
    """Return [rows, columns] pointers into a [tokens, heads, SIZE] tensor, and their mask."""
    offset = token.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
    return base_ptr + offset[:, None] + column[None, :], valid[:, None] & (column[None, :] < SIZE)


@triton.jit
def finalise_rows(
    state, out_ptrs, mask, lse_ptr, sinks_ptr, token, head, valid, HEADS: tl.constexpr
):  # fmt: skip
    """Normalise the online softmax's state into the output rows.

    With `lse_ptr`, first merge in the output that `out_ptrs` already holds, and update its LSE.
    """
    acc, row_max, row_sum = state
    if lse_ptr is not None:
        lse_ptr += token.to(tl.int64) * HEADS + head
        lse = tl.load(lse_ptr, valid, other=float("-inf")) * LOG2_E
        previous = tl.load(out_ptrs, mask & (lse > MAX_INIT)[:, None], other=0.0)
        weight, rescale, row_max, row_sum = online_softmax_update(
            lse[:, None], 1.0, row_max, row_sum
        )
        acc = acc * rescale[:, None] + weight * previous.to(tl.float32)
        tl.debug_barrier()  # Several threads read each LSE, and one writes it.
        tl.store(lse_ptr, (row_max + tl.log2(row_sum)) / LOG2_E, valid)
    return normalise(acc, row_max, row_sum, sinks_ptr, head)


@triton.jit
def quantise_rows(
    out, scales_ptr, row, token, head, valid, HEADS: tl.constexpr, PAIRED: tl.constexpr
):
    """Quantise each output row to FP8 and store its scale, if there is a `scales_ptr`.

    `out` must hold whole rows. If PAIRED, two neighbouring rows are two heads of one token, and
    share a scale.
    """
    if scales_ptr is not None:
        amax = tl.max(tl.abs(out), axis=1)
        if PAIRED:
            amax = tl.maximum(amax, tl.gather(amax, (row ^ 1) % out.shape[0], 0))
            head //= 2
        scale = scale_to_fit(amax)
        tl.store(scales_ptr + token.to(tl.int64) * (HEADS // (1 + PAIRED)) + head, scale, valid)
        out = to_codes(out, scale[:, None])
    return out


@triton.jit
def store_partial(state, partials_ptr, partial_lse_ptr, row, valid, column, SIZE: tl.constexpr):
    """Store one split-KV partial, an output and its base-2 LSE, at these rows of scratch memory."""
    acc, row_max, row_sum = state
    partial = normalise(acc, row_max, row_sum, None, None)
    mask = valid[:, None] & (column[None, :] < SIZE)
    tl.store(partials_ptr + row[:, None] * SIZE + column[None, :], partial, mask)
    tl.store(partial_lse_ptr + row, row_max + tl.log2(row_sum), valid)
