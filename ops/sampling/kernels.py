"""Gumbel-max sampling: take the allowed token whose score, logit / temperature + noise, is highest.

`scan_kernel` finds that winner in each chunk of the vocabulary, as if all tokens were allowed.
`choose_kernel`, one program a row, takes the best of them and checks it against top-k, top-p and
min-p. If it is rejected, only its chunk is resampled, from the tokens ranked before it. So no top-p
threshold is ever computed, and the result is still a sample of the filtered distribution.

Tokens are ranked by logit, and equal logits by lowest id, as in vLLM's Triton filter.
"""

import triton
import triton.language as tl

from vllm_plugin.ops.pdl import pdl_wait_and_trigger
from vllm_plugin.ops.sampling.noise import gumbel_noise, noise_key
from vllm_plugin.ops.sampling.passes import (
    FP32_MAX,
    NEG_INF,
    count_ties,
    is_outside_top_p,
    kth_largest,
    load_logits,
)
from vllm_plugin.ops.shapes import MIN_NORMAL

# The scan also keeps the highest logit of each group of this many tokens. The k-th largest of those
# is a lower bound on the top-k threshold, and usually equal to it.
GROUP_SIZE = 64
_GROUP_SIZE = tl.constexpr(GROUP_SIZE)

# Between these, a temperature and its reciprocal are both normal fp32 numbers.
_MIN_TEMPERATURE, _MAX_TEMPERATURE = tl.constexpr(MIN_NORMAL), tl.constexpr(1 / MIN_NORMAL)

_PER_ROW = ["req_idx_ptr", "positions_ptr", "temperature_ptr", "top_k_ptr", "seeds_ptr"]


@triton.jit
def _load_params(row, req_idx_ptr, num_reqs, positions_ptr, temperature_ptr, top_k_ptr, seeds_ptr):
    """Load a row's sampling parameters. A greedy row, such as padding, gets temperature 0."""
    req_idx = row if req_idx_ptr is None else tl.load(req_idx_ptr + row)
    mask = (req_idx >= 0) & (req_idx < num_reqs)
    temperature = tl.load(temperature_ptr + req_idx, mask, other=0.0).to(tl.float32)
    top_k = tl.load(top_k_ptr + req_idx, mask, other=0)
    is_random = (temperature >= _MIN_TEMPERATURE) & (top_k != 1)
    temperature = tl.where(is_random, tl.minimum(temperature, _MAX_TEMPERATURE), 0.0)
    key = noise_key(tl.load(seeds_ptr + req_idx, mask, other=0), tl.load(positions_ptr + row))
    return req_idx, temperature, top_k, key


@triton.jit
def _scale(logits, max_logit, temperature):
    """Return (logits - max_logit) / temperature, which cannot overflow upwards."""
    return (logits - tl.maximum(max_logit, -FP32_MAX)) * (1.0 / temperature)


@triton.jit
def _argmax(scores, token):
    """Return the highest score, and the lowest token id that has it."""
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, token, 2147483647))


@triton.jit
def _ranks_before(logit, token, cutoff_logit, cutoff_token):
    return (logit > cutoff_logit) | ((logit == cutoff_logit) & (token < cutoff_token))


@triton.jit(do_not_specialize=["num_reqs"], do_not_specialize_on_alignment=_PER_ROW)
def scan_kernel(
    logits_ptr, logits_stride, req_idx_ptr, num_reqs, positions_ptr, temperature_ptr, top_k_ptr,
    seeds_ptr, chunk_max_ptr, scores_ptr, winners_ptr, group_max_ptr,
    VOCAB_SIZE: tl.constexpr, CHUNK: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Sample one token from each chunk, unfiltered, with scores relative to the chunk's maximum.

    The grid is (row, chunk).
    """
    CHUNKS: tl.constexpr = (VOCAB_SIZE + CHUNK - 1) // CHUNK
    GROUPS: tl.constexpr = CHUNK // _GROUP_SIZE
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    pdl_wait_and_trigger(USE_PDL)

    token = chunk * CHUNK + tl.arange(0, CHUNK)
    logits = load_logits(logits_ptr + row * logits_stride, token, VOCAB_SIZE)
    _, temperature, top_k, key = _load_params(
        row, req_idx_ptr, num_reqs, positions_ptr, temperature_ptr, top_k_ptr, seeds_ptr
    )
    index, scores = row * CHUNKS + chunk, logits
    if temperature > 0:
        max_logit = tl.max(logits)
        tl.store(chunk_max_ptr + index, max_logit)
        if (top_k > 0) & (top_k < VOCAB_SIZE):
            # Neighbouring tokens are often likely together, so they go to different groups.
            group_max = tl.max(tl.reshape(logits, [_GROUP_SIZE, GROUPS]), axis=0)
            tl.store(group_max_ptr + index * GROUPS + tl.arange(0, GROUPS), group_max)
        scores = _scale(logits, max_logit, temperature) + gumbel_noise(key, token)
    score, winner = _argmax(scores, token)
    tl.store(scores_ptr + index, score)
    tl.store(winners_ptr + index, winner)


@triton.jit(
    do_not_specialize=["num_reqs"],
    do_not_specialize_on_alignment=[*_PER_ROW, "top_p_ptr", "min_p_ptr"],
)
def choose_kernel(
    logits_ptr, logits_stride, req_idx_ptr, num_reqs, positions_ptr, temperature_ptr, top_k_ptr,
    seeds_ptr, chunk_max_ptr, scores_ptr, winners_ptr, group_max_ptr, top_p_ptr, min_p_ptr, out_ptr,
    VOCAB_SIZE: tl.constexpr, CHUNK: tl.constexpr, BLOCK_CHUNKS: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """Reduce a row's chunk winners to one token, resampling while a filter rejects it."""
    CHUNKS: tl.constexpr = (VOCAB_SIZE + CHUNK - 1) // CHUNK
    GROUPS: tl.constexpr = CHUNKS * CHUNK // _GROUP_SIZE
    row, chunk = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_CHUNKS)
    row_ptr = logits_ptr + row * logits_stride
    pdl_wait_and_trigger(USE_PDL)

    scores = tl.load(scores_ptr + row * CHUNKS + chunk, chunk < CHUNKS, other=NEG_INF)
    winners = tl.load(winners_ptr + row * CHUNKS + chunk, chunk < CHUNKS, other=VOCAB_SIZE)
    req_idx, temperature, top_k, key = _load_params(
        row, req_idx_ptr, num_reqs, positions_ptr, temperature_ptr, top_k_ptr, seeds_ptr
    )
    if temperature > 0:
        chunk_max = tl.load(chunk_max_ptr + row * CHUNKS + chunk, chunk < CHUNKS, other=NEG_INF)
        max_logit, top_p = tl.max(chunk_max), tl.load(top_p_ptr + req_idx).to(tl.float32)

        threshold = tl.full([], NEG_INF, tl.float32)  # the least logit that top-k and min-p allow
        kept_ties = 0  # how many tokens with that logit top-k has room for; 0 is no limit
        if (top_k > 0) & (top_k < VOCAB_SIZE):
            k = top_k.to(tl.int32)
            threshold, higher = kth_largest(
                group_max_ptr + row * GROUPS, k, threshold, max_logit, GROUPS, 1, CHUNK
            )
            threshold, higher = kth_largest(row_ptr, k, threshold, max_logit, VOCAB_SIZE, 4, CHUNK)
            kept_ties = k - higher
        if min_p_ptr is not None:
            min_p = tl.load(min_p_ptr + req_idx).to(tl.float32)
            if min_p > 0:
                min_p_logit = max_logit + temperature * tl.minimum(tl.log(min_p), 0.0)
                kept_ties = tl.where(min_p_logit > threshold, 0, kept_ties)
                threshold = tl.maximum(threshold, min_p_logit)
        scores = tl.where(
            chunk_max >= threshold, scores + _scale(chunk_max, max_logit, temperature), NEG_INF
        )

        # The best-ranked token that is known to be ruled out.
        cutoff_logit, cutoff_token = threshold, tl.full([], VOCAB_SIZE, tl.int32)
        rejected = max_logit > NEG_INF
        while rejected:
            winner = _argmax(scores, winners)[1]
            logit = load_logits(row_ptr, winner, VOCAB_SIZE)
            if _ranks_before(logit, winner, cutoff_logit, cutoff_token):
                at_top_k_cutoff, ties = (kept_ties > 0) & (logit == threshold), 0
                if at_top_k_cutoff | ((top_p < 1) & (logit == max_logit)):
                    first_chunk = tl.min(tl.where(chunk_max >= logit, chunk, CHUNKS))
                    ties = count_ties(row_ptr, logit, first_chunk, winner, VOCAB_SIZE, CHUNK)
                rejected = at_top_k_cutoff & (ties >= kept_ties)
                if (top_p < 1) & ((logit < max_logit) | (ties > 0)) & ~rejected:
                    rejected = is_outside_top_p(
                        row_ptr, winner, logit, threshold, kept_ties, max_logit, temperature, top_p,
                        VOCAB_SIZE, CHUNK,
                    )  # fmt: skip
                cutoff_logit, cutoff_token = logit, winner  # read only if it was rejected
            if rejected:
                token = winner // CHUNK * CHUNK + tl.arange(0, CHUNK)
                logits = load_logits(row_ptr, token, VOCAB_SIZE)
                allowed = _ranks_before(logits, token, cutoff_logit, cutoff_token)
                noisy = _scale(logits, max_logit, temperature) + gumbel_noise(key, token)
                score, resampled = _argmax(tl.where(allowed, noisy, NEG_INF), token)
                scores = tl.where(chunk == winner // CHUNK, score, scores)
                winners = tl.where(chunk == winner // CHUNK, resampled, winners)
    tl.store(out_ptr + row, _argmax(scores, winners)[1])
