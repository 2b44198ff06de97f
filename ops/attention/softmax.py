"""The steps of an online softmax, in base 2, shared by the attention and merge kernels."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# The running maximum starts finite, so that a row without keys never computes inf - inf.
MAX_INIT = tl.constexpr(-1e30)


@triton.jit
def soft_cap(scores, cap):
    """Return cap * tanh(scores / cap), without exponentiating a positive number."""
    small = tl.exp2(tl.abs(scores) * (-2 * LOG2_E / cap))
    return tl.where(scores < 0, -cap, cap) * ((1.0 - small) / (1.0 + small))


@triton.jit
def softmax_numerators(scores, scale, row_max):
    """Exponentiate the [rows, n] logits `scores * scale` against the new running maximum.

    Returns those unnormalised probabilities, the factor that rescales earlier sums, and the new
    maximum.
    """
    new_max = tl.maximum(row_max, tl.max(scores, axis=1) * scale)
    return tl.exp2(scores * scale - new_max[:, None]), tl.exp2(row_max - new_max), new_max


@triton.jit
def online_softmax_update(scores, scale, row_max, row_sum):
    """Add logits to an online softmax: return `softmax_numerators` and the new running sum."""
    probs, rescale, new_max = softmax_numerators(scores, scale, row_max)
    return probs, rescale, new_max, row_sum * rescale + tl.sum(probs, axis=1)


@triton.jit
def normalise(acc, row_max, row_sum, sinks_ptr, head):
    """Divide a [rows, d] accumulator by its softmax denominator.

    An attention sink is one more logit, whose value is zero.
    """
    factor = 1.0
    if sinks_ptr is not None:
        sink = tl.load(sinks_ptr + head).to(tl.float32) * LOG2_E
        sink = tl.minimum(sink, 3e38, propagate_nan=tl.PropagateNan.ALL)  # never inf - inf
        new_max = tl.maximum(row_max, sink)
        factor = tl.exp2(row_max - new_max)
        row_sum = row_sum * factor + tl.exp2(sink - new_max)
    return acc * (factor / tl.where(row_sum == 0, 1.0, row_sum))[:, None]
