"""Passes of one program over one row of logits."""

import triton
import triton.language as tl

NEVER = tl.constexpr(float("-inf"))


@triton.jit
def load_logits(row_ptr, token, COUNT: tl.constexpr):
    """In fp32. NaN counts as a token that is ruled out."""
    logits = tl.load(row_ptr + token, token < COUNT, other=NEVER).to(tl.float32)
    return tl.where(logits == logits, logits, NEVER)


@triton.jit
def kth_largest(
    row_ptr, k, low, high, COUNT: tl.constexpr, PROBES: tl.constexpr, CHUNK: tl.constexpr
):
    """Bisects between the bounds, which move to values of the row, so the answer is exact.

    The first PROBES passes step up from `low`, for when that is likely to be the answer.
    """
    passes = 0
    while low < high:
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where((passes >= PROBES) & (middle > low) & (middle < high), middle, low)
        counts = tl.zeros([CHUNK], tl.int32)
        next_up = tl.full([CHUNK], -NEVER, tl.float32)
        next_down = tl.full([CHUNK], NEVER, tl.float32)
        for base in tl.range(0, COUNT, CHUNK, num_stages=3):
            values = load_logits(row_ptr, base + tl.arange(0, CHUNK), COUNT)
            above = values > pivot
            counts += above.to(tl.int32)
            next_up = tl.where(above, tl.minimum(next_up, values), next_up)
            next_down = tl.where(above, next_down, tl.maximum(next_down, values))
        if tl.sum(counts) >= k:
            low = tl.min(next_up)
        else:
            high = tl.max(next_down)
        passes += 1
    return high


@triton.jit
def share_above(
    row_ptr, logit, floor, peak, temperature, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr
):
    """The probability of the tokens above `logit`, among those that reach `floor`."""
    to_base_2 = 1.4426950408889634 / temperature
    above, total = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
    for base in tl.range(0, VOCABULARY, CHUNK, num_stages=3):
        logits = load_logits(row_ptr, base + tl.arange(0, CHUNK), VOCABULARY)
        weights = tl.exp2((logits - peak) * to_base_2)
        above += tl.where(logits > logit, weights, 0.0)
        total += tl.where(logits >= floor, weights, 0.0)
    return tl.sum(above) / tl.sum(total)
