"""Gumbel-max sampling: the token is the allowed one whose logit / temperature + noise is highest.

The scan finds that winner in each chunk of the vocabulary, as if all were allowed. One program a
row then takes the best of them, and checks it. If a filter rules it out, only its chunk is drawn
again, from the tokens with higher logits. So no top-p threshold is ever computed, and the result is
still that of a draw from the filtered distribution.
"""

import triton
import triton.language as tl

from vllm_plugin.ops.dependent_launch import follow_previous_kernel
from vllm_plugin.ops.sampling.noise import gumbel_noise, noise_key
from vllm_plugin.ops.sampling.passes import NEVER, kth_largest, load_logits, share_above

# The scan also keeps the highest logit of each group of this many tokens. The k-th largest of those
# is a lower bound on the top-k threshold, and usually equal to it.
GROUP_SIZE = 64
_GROUP_SIZE = tl.constexpr(GROUP_SIZE)

_PER_ROW = ["slots_ptr", "positions_ptr", "temperature_ptr", "top_k_ptr", "seeds_ptr"]


@triton.jit
def _load_settings(row, slots_ptr, positions_ptr, temperature_ptr, top_k_ptr, seeds_ptr):
    """A row of slot -1 is padding, and greedy."""
    slot = row if slots_ptr is None else tl.load(slots_ptr + row)
    temperature = tl.load(temperature_ptr + slot, slot >= 0, other=0.0).to(tl.float32)
    top_k = tl.load(top_k_ptr + slot, slot >= 0, other=0)
    key = noise_key(tl.load(seeds_ptr + slot, slot >= 0, other=0), tl.load(positions_ptr + row))
    return slot, temperature, top_k, key


@triton.jit
def _draw(logits, token, temperature, key):
    """The highest score, and the first token that has it."""
    scores = logits
    if temperature > 0:
        noisy = logits * (1.0 / temperature) + gumbel_noise(key, token)
        scores = tl.where(logits > NEVER, tl.maximum(noisy, -3e38), NEVER)
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, token, 2147483647))


@triton.jit(do_not_specialize_on_alignment=_PER_ROW)
def scan_kernel(
    logits_ptr, logits_stride, slots_ptr, positions_ptr, temperature_ptr, top_k_ptr, seeds_ptr,
    peaks_ptr, scores_ptr, winners_ptr, groups_ptr,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """The grid is (row, chunk)."""
    CHUNKS: tl.constexpr = (VOCABULARY + CHUNK - 1) // CHUNK
    GROUPS: tl.constexpr = CHUNK // _GROUP_SIZE
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    follow_previous_kernel(DEPENDENT)

    token = chunk * CHUNK + tl.arange(0, CHUNK)
    logits = load_logits(logits_ptr + row * logits_stride, token, VOCABULARY)
    _, temperature, top_k, key = _load_settings(
        row, slots_ptr, positions_ptr, temperature_ptr, top_k_ptr, seeds_ptr
    )
    score, winner = _draw(logits, token, temperature, key)
    at = row * CHUNKS + chunk
    tl.store(scores_ptr + at, score)
    tl.store(winners_ptr + at, winner)
    if temperature > 0:
        tl.store(peaks_ptr + at, tl.max(logits))
        if (top_k > 0) & (top_k < VOCABULARY):
            # Neighbouring tokens are often likely together, so they go to different groups.
            groups = tl.max(tl.reshape(logits, [_GROUP_SIZE, GROUPS]), axis=0)
            tl.store(groups_ptr + at * GROUPS + tl.arange(0, GROUPS), groups)


@triton.jit(do_not_specialize_on_alignment=[*_PER_ROW, "top_p_ptr", "min_p_ptr"])
def choose_kernel(
    logits_ptr, logits_stride, slots_ptr, positions_ptr, temperature_ptr, top_k_ptr, seeds_ptr,
    peaks_ptr, scores_ptr, winners_ptr, groups_ptr, top_p_ptr, min_p_ptr, out_ptr,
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
        row, slots_ptr, positions_ptr, temperature_ptr, top_k_ptr, seeds_ptr
    )
    if temperature > 0:
        peaks = tl.load(peaks_ptr + row * CHUNKS + chunk, chunk < CHUNKS, other=NEVER)
        peak, top_p = tl.max(peaks), tl.load(top_p_ptr + slot).to(tl.float32)

        floor = tl.full([], NEVER, tl.float32)  # the least logit that top-k and min-p allow
        if (top_k > 0) & (top_k < VOCABULARY):
            floor = kth_largest(groups_ptr + row * GROUPS, top_k, floor, peak, GROUPS, 1, CHUNK)
            floor = kth_largest(row_ptr, top_k, floor, peak, VOCABULARY, 4, CHUNK)
        if min_p_ptr is not None:
            min_p = tl.load(min_p_ptr + slot).to(tl.float32)
            if min_p > 0:
                floor = tl.maximum(floor, peak + temperature * tl.minimum(tl.log(min_p), 0.0))
        scores = tl.where(peaks >= floor, scores, NEVER)

        beaten = tl.full([], NEVER, tl.float32)  # the highest logit found outside top-p
        rejected = peak > NEVER
        while rejected:
            winner = tl.min(tl.where(scores == tl.max(scores), winners, VOCABULARY))
            logit = load_logits(row_ptr, winner, VOCABULARY)
            if (top_p < 1) & (logit >= floor) & (logit > beaten) & (logit < peak):
                share = share_above(row_ptr, logit, floor, peak, temperature, VOCABULARY, CHUNK)
                beaten = tl.where(share >= top_p, logit, beaten)
            rejected = (logit < floor) | (logit <= beaten)
            if rejected:
                token = winner // CHUNK * CHUNK + tl.arange(0, CHUNK)
                logits = load_logits(row_ptr, token, VOCABULARY)
                logits = tl.where((logits >= floor) & (logits > beaten), logits, NEVER)
                score, drawn = _draw(logits, token, temperature, key)
                scores = tl.where(chunk == winner // CHUNK, score, scores)
                winners = tl.where(chunk == winner // CHUNK, drawn, winners)
    tl.store(out_ptr + row, tl.min(tl.where(scores == tl.max(scores), winners, VOCABULARY)))
