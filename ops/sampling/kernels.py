"""Gumbel-max sampling: the token is the allowed one whose logit / temperature + noise is highest.

The scan finds that winner in each chunk of the vocabulary, as if all were allowed. One program a
row then takes the best of them, and checks it. If a filter rules it out, only its chunk is drawn
again, from the tokens ranked before it. So no top-p threshold is ever computed, and the result is
still that of a draw from the filtered distribution.

Tokens are ranked by logit, and equal logits by lowest id, as in vLLM's Triton filter.
"""

import triton
import triton.language as tl

from vllm_plugin.ops.pdl import follow_previous_kernel
from vllm_plugin.ops.sampling.noise import gumbel_noise, noise_key
from vllm_plugin.ops.sampling.passes import (
    LARGEST,
    NEVER,
    count_ties,
    is_outside_top_p,
    kth_largest,
    load_logits,
)
from vllm_plugin.ops.shapes import LEAST_NORMAL

# The scan also keeps the highest logit of each group of this many tokens. The k-th largest of those
# is a lower bound on the top-k threshold, and usually equal to it.
GROUP_SIZE = 64
_GROUP_SIZE = tl.constexpr(GROUP_SIZE)

# Between these, a temperature and its reciprocal are both normal fp32 numbers.
_COLDEST, _HOTTEST = tl.constexpr(LEAST_NORMAL), tl.constexpr(1 / LEAST_NORMAL)

_PER_ROW = ["slots_ptr", "positions_ptr", "temperature_ptr", "top_k_ptr", "seeds_ptr"]


@triton.jit
def _load_settings(row, slots_ptr, num_slots, positions_ptr, temperature_ptr, top_k_ptr, seeds_ptr):
    """Loads a row's settings. A greedy row, such as one without a slot, gets temperature 0."""
    slot = row if slots_ptr is None else tl.load(slots_ptr + row)
    known = (slot >= 0) & (slot < num_slots)
    temperature = tl.load(temperature_ptr + slot, known, other=0.0).to(tl.float32)
    top_k = tl.load(top_k_ptr + slot, known, other=0)
    is_random = (temperature >= _COLDEST) & (top_k != 1)
    temperature = tl.where(is_random, tl.minimum(temperature, _HOTTEST), 0.0)
    key = noise_key(tl.load(seeds_ptr + slot, known, other=0), tl.load(positions_ptr + row))
    return slot, temperature, top_k, key


@triton.jit
def _scale(logits, peak, temperature):
    """Returns (logits - peak) / temperature, which cannot overflow upwards."""
    return (logits - tl.maximum(peak, -LARGEST)) * (1.0 / temperature)


@triton.jit
def _best(scores, token):
    """Returns the highest score, and the first token that has it."""
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, token, 2147483647))


@triton.jit
def _ranks_before(logit, token, edge_logit, edge_token):
    return (logit > edge_logit) | ((logit == edge_logit) & (token < edge_token))


@triton.jit(do_not_specialize=["num_slots"], do_not_specialize_on_alignment=_PER_ROW)
def scan_kernel(
    logits_ptr, logits_stride, slots_ptr, num_slots, positions_ptr, temperature_ptr, top_k_ptr,
    seeds_ptr, peaks_ptr, scores_ptr, winners_ptr, groups_ptr,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """Draws from each chunk, with scores relative to its peak. The grid is (row, chunk)."""
    CHUNKS: tl.constexpr = (VOCABULARY + CHUNK - 1) // CHUNK
    GROUPS: tl.constexpr = CHUNK // _GROUP_SIZE
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    follow_previous_kernel(DEPENDENT)

    token = chunk * CHUNK + tl.arange(0, CHUNK)
    logits = load_logits(logits_ptr + row * logits_stride, token, VOCABULARY)
    _, temperature, top_k, key = _load_settings(
        row, slots_ptr, num_slots, positions_ptr, temperature_ptr, top_k_ptr, seeds_ptr
    )
    at, scores = row * CHUNKS + chunk, logits
    if temperature > 0:
        peak = tl.max(logits)
        tl.store(peaks_ptr + at, peak)
        if (top_k > 0) & (top_k < VOCABULARY):
            # Neighbouring tokens are often likely together, so they go to different groups.
            groups = tl.max(tl.reshape(logits, [_GROUP_SIZE, GROUPS]), axis=0)
            tl.store(groups_ptr + at * GROUPS + tl.arange(0, GROUPS), groups)
        scores = _scale(logits, peak, temperature) + gumbel_noise(key, token)
    score, winner = _best(scores, token)
    tl.store(scores_ptr + at, score)
    tl.store(winners_ptr + at, winner)


@triton.jit(
    do_not_specialize=["num_slots"],
    do_not_specialize_on_alignment=[*_PER_ROW, "top_p_ptr", "min_p_ptr"],
)
def choose_kernel(
    logits_ptr, logits_stride, slots_ptr, num_slots, positions_ptr, temperature_ptr, top_k_ptr,
    seeds_ptr, peaks_ptr, scores_ptr, winners_ptr, groups_ptr, top_p_ptr, min_p_ptr, out_ptr,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, CHUNK_COLUMNS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):  # fmt: skip
    CHUNKS: tl.constexpr = (VOCABULARY + CHUNK - 1) // CHUNK
    GROUPS: tl.constexpr = CHUNKS * CHUNK // _GROUP_SIZE
    row, chunk = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK_COLUMNS)
    row_ptr = logits_ptr + row * logits_stride
    follow_previous_kernel(DEPENDENT)

    scores = tl.load(scores_ptr + row * CHUNKS + chunk, chunk < CHUNKS, other=NEVER)
    winners = tl.load(winners_ptr + row * CHUNKS + chunk, chunk < CHUNKS, other=VOCABULARY)
    slot, temperature, top_k, key = _load_settings(
        row, slots_ptr, num_slots, positions_ptr, temperature_ptr, top_k_ptr, seeds_ptr
    )
    if temperature > 0:
        peaks = tl.load(peaks_ptr + row * CHUNKS + chunk, chunk < CHUNKS, other=NEVER)
        peak, top_p = tl.max(peaks), tl.load(top_p_ptr + slot).to(tl.float32)

        floor = tl.full([], NEVER, tl.float32)  # the least logit that top-k and min-p allow
        kept_at_floor = 0  # how many tokens with that logit top-k has room for; 0 is no limit
        if (top_k > 0) & (top_k < VOCABULARY):
            k = top_k.to(tl.int32)
            floor, higher = kth_largest(groups_ptr + row * GROUPS, k, floor, peak, GROUPS, 1, CHUNK)
            floor, higher = kth_largest(row_ptr, k, floor, peak, VOCABULARY, 4, CHUNK)
            kept_at_floor = k - higher
        if min_p_ptr is not None:
            min_p = tl.load(min_p_ptr + slot).to(tl.float32)
            if min_p > 0:
                least = peak + temperature * tl.minimum(tl.log(min_p), 0.0)
                kept_at_floor = tl.where(least > floor, 0, kept_at_floor)
                floor = tl.maximum(floor, least)
        scores = tl.where(peaks >= floor, scores + _scale(peaks, peak, temperature), NEVER)

        # The best-ranked token that is known to be ruled out.
        edge_logit, edge_token = floor, tl.full([], VOCABULARY, tl.int32)
        rejected = peak > NEVER
        while rejected:
            winner = _best(scores, winners)[1]
            logit = load_logits(row_ptr, winner, VOCABULARY)
            if _ranks_before(logit, winner, edge_logit, edge_token):
                at_top_k_edge, ties = (kept_at_floor > 0) & (logit == floor), 0
                if at_top_k_edge | ((top_p < 1) & (logit == peak)):
                    first_chunk = tl.min(tl.where(peaks >= logit, chunk, CHUNKS))
                    ties = count_ties(row_ptr, logit, first_chunk, winner, VOCABULARY, CHUNK)
                rejected = at_top_k_edge & (ties >= kept_at_floor)
                if (top_p < 1) & ((logit < peak) | (ties > 0)) & ~rejected:
                    rejected = is_outside_top_p(
                        row_ptr, winner, logit, floor, kept_at_floor, peak, temperature, top_p,
                        VOCABULARY, CHUNK,
                    )  # fmt: skip
                edge_logit, edge_token = logit, winner  # read only if it was rejected
            if rejected:
                token = winner // CHUNK * CHUNK + tl.arange(0, CHUNK)
                logits = load_logits(row_ptr, token, VOCABULARY)
                allowed = _ranks_before(logits, token, edge_logit, edge_token)
                noisy = _scale(logits, peak, temperature) + gumbel_noise(key, token)
                score, drawn = _best(tl.where(allowed, noisy, NEVER), token)
                scores = tl.where(chunk == winner // CHUNK, score, scores)
                winners = tl.where(chunk == winner // CHUNK, drawn, winners)
    tl.store(out_ptr + row, _best(scores, winners)[1])
