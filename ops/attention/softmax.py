"""The steps of an online softmax, in base 2, shared by the attention and merge kernels."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# The running maximum starts finite, so that a row without keys never computes inf - inf.
LOWEST = tl.constexpr(-1e30)


@triton.jit
def soft_cap(scores, cap):
    """cap * tanh(scores / cap), exponentiating nothing positive."""
    small = tl.exp2(tl.abs(scores) * (-2 * LOG2_E / cap))
    return tl.where(scores < 0, -cap, cap) * ((1.0 - small) / (1.0 + small))


@triton.jit
def weigh_logits(scores, scale, row_max):
    """For [rows, n] more logits, `scores * scale`: their weights, the factor for all that was
    summed before, and the new maximum."""
    new_max = tl.maximum(row_max, tl.max(scores, axis=1) * scale)
    return tl.exp2(scores * scale - new_max[:, None]), tl.exp2(row_max - new_max), new_max


@triton.jit
def online_softmax_update(scores, scale, row_max, row_sum):
    """`weigh_logits`, and the new sum."""
    weights, decay, new_max = weigh_logits(scores, scale, row_max)
    return weights, decay, new_max, row_sum * decay + tl.sum(weights, axis=1)


@triton.jit
def normalise(total, row_max, row_sum, sinks_ptr, head):
    """[rows, d] weighted sums over their weights. A sink is one more logit, whose value is zero."""
    factor = 1.0
    if sinks_ptr is not None:
        sink = tl.load(sinks_ptr + head).to(tl.float32) * LOG2_E
        sink = tl.minimum(sink, 3e38, propagate_nan=tl.PropagateNan.ALL)  # never inf - inf
        new_max = tl.maximum(row_max, sink)
        factor = tl.exp2(row_max - new_max)
        row_sum = row_sum * factor + tl.exp2(sink - new_max)
    return total * (factor / tl.where(row_sum == 0, 1.0, row_sum))[:, None]
