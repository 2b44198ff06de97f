"""Reductions by one program over one row of logits, for top-k and top-p."""

import triton
import triton.language as tl

NEG_INF = tl.constexpr(float("-inf"))
FP32_MAX = tl.constexpr(3.4028234663852886e38)


@triton.jit
def _load_clamped(row_ptr, token, COUNT: tl.constexpr):
    """Load logits in fp32. Infinity becomes FP32_MAX, so that a row's maximum can be subtracted."""
    logits = tl.load(row_ptr + token, token < COUNT, other=NEG_INF).to(tl.float32)
    return tl.minimum(logits, FP32_MAX, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def load_logits(row_ptr, token, COUNT: tl.constexpr):
    """Load logits in fp32. NaN becomes minus infinity, which masks the token."""
    logits = _load_clamped(row_ptr, token, COUNT)
    return tl.where(logits == logits, logits, NEG_INF)


@triton.jit
def _next_float(x):
    """Return the least fp32 number above x."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    return (bits + tl.where(x < 0, -1, 1)).to(tl.float32, bitcast=True)


@triton.jit
def kth_largest(
    row_ptr, k, low, high, COUNT: tl.constexpr, PROBES: tl.constexpr, CHUNK: tl.constexpr
):
    """Return the row's k-th largest value, and how many values are above it.

    It bisects between `low` and the row's maximum `high`, which move to values of the row, so the
    answer is exact. The first PROBES passes step up from `low`, for when that is the likely answer.
    """
    passes, higher = 0, 0
    while low < high:
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where((passes >= PROBES) & (middle > low) & (middle < high), middle, low)
        counts = tl.zeros([CHUNK], tl.int32)
        next_up = tl.full([CHUNK], -NEG_INF, tl.float32)
        next_down = tl.full([CHUNK], NEG_INF, tl.float32)
        for base in tl.range(0, COUNT, CHUNK, num_stages=3):
            values = load_logits(row_ptr, base + tl.arange(0, CHUNK), COUNT)
            above = values > pivot
            counts += above.to(tl.int32)
            next_up = tl.where(above, tl.minimum(next_up, values), next_up)
            next_down = tl.where(above, next_down, tl.maximum(next_down, values))
        count = tl.sum(counts)
        if count >= k:
            low = tl.min(next_up)
        else:
            high, higher = tl.max(next_down), count
        passes += 1
    return high, higher


@triton.jit
def count_ties(row_ptr, logit, first_chunk, end, VOCAB_SIZE: tl.constexpr, CHUNK: tl.constexpr):
    """Count the tokens that have `logit`, from `first_chunk` up to token `end`."""
    ties = tl.zeros([CHUNK], tl.int32)
    for chunk in tl.range(first_chunk, end // CHUNK + 1, num_stages=3):
        token = chunk * CHUNK + tl.arange(0, CHUNK)
        ties += ((_load_clamped(row_ptr, token, VOCAB_SIZE) == logit) & (token < end)).to(tl.int32)
    return tl.sum(ties)


@triton.jit
def is_outside_top_p(
    row_ptr, winner, logit, threshold, kept_ties, max_logit, temperature, top_p,
    VOCAB_SIZE: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """Return whether the tokens ranked before `winner` hold `top_p` of the probability.

    That is among the tokens above `threshold` and `kept_ties` of those at it; 0 stands for all.
    """
    to_base_2, column = 1.4426950408889634 / temperature, tl.arange(0, CHUNK)
    min_kept = tl.where(kept_ties > 0, _next_float(threshold), threshold)
    # Ties in the winner's chunk are taken first, so the loop needs one comparison for the rank.
    start, above_logit = winner // CHUNK * CHUNK, _next_float(logit)
    tied = (_load_clamped(row_ptr, start + column, VOCAB_SIZE) == logit) & (start + column < winner)
    before = tl.where(tied, tl.exp2((logit - max_logit) * to_base_2), 0.0)
    total = tl.zeros([CHUNK], tl.float32)
    for base in tl.range(0, VOCAB_SIZE, CHUNK, num_stages=3):
        logits = _load_clamped(row_ptr, base + column, VOCAB_SIZE)  # NaN fails both comparisons
        weights = tl.exp2((logits - max_logit) * to_base_2)
        before += tl.where(logits >= tl.where(base < start, logit, above_logit), weights, 0.0)
        total += tl.where(logits >= min_kept, weights, 0.0)
    tied_mass = kept_ties * tl.exp2((threshold - max_logit) * to_base_2)
    return tl.sum(before) >= top_p * (tl.sum(total) + tied_mass)
