"""Per-request rules that change logits before sampling, in vLLM's order and with its arithmetic.

`_adjust_kernel` makes the one pass over the logits: the grammar, allowed tokens, logit bias and the
three penalties. `_ban_kernel` then rules out single tokens, for `min_tokens` and bad words.

With drafts a request has several rows in a row, and each sees the drafts before it as output.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.pdl import pdl_wait_and_trigger
from vllm_plugin.ops.runtime import replaceable, runtime_for
from vllm_plugin.ops.sampling.passes import NEG_INF
from vllm_plugin.ops.shapes import ceil_div, next_power_of_2

_BLOCK_WORDS = 128


class Penalties(NamedTuple):
    repetition: torch.Tensor  # [requests]; 1 is off
    frequency: torch.Tensor  # [requests]; 0 is off
    presence: torch.Tensor  # [requests]; 0 is off
    prompt_bits: torch.Tensor  # [requests, vocabulary / 32], set for the tokens of the prompt
    output_counts: torch.Tensor  # [requests, vocabulary]


class TokenList(NamedTuple):
    lengths: torch.Tensor  # [requests]; 0 is off
    tokens: torch.Tensor  # [requests, capacity]


class BadWords(NamedTuple):
    counts: torch.Tensor  # [requests]
    offsets: torch.Tensor  # [requests, most words + 1], into `tokens`
    tokens: torch.Tensor  # [requests, capacity]


class SamplingRules(NamedTuple):
    """Contiguous tables by request index. Biases and penalties are fp32, and the rest int32."""

    allowed: TokenList
    biased: TokenList  # without repeats
    biases: torch.Tensor  # like `biased.tokens`
    penalties: Penalties
    stops: TokenList  # the tokens that would end the request
    min_lengths: torch.Tensor  # [requests], with the prompt; until then `stops` are ruled out
    may_stop_early: torch.Tensor  # [requests], whether they stay if no other token is left
    bad_words: BadWords
    prompt_lengths: torch.Tensor  # [requests]; a bad word must lie wholly after the prompt
    token_ids: torch.Tensor  # [requests, max_len], the prompt and the output


class Grammars(NamedTuple):
    """The tokens that grammars allow in this step."""

    indices: torch.Tensor  # [requests of the batch], into `bits`; -1 is no grammar
    bits: torch.Tensor  # [grammars, rows of a request, vocabulary / 32]


@triton.jit
def _load_bits(words_ptr, token, WORDS: tl.constexpr):
    words = tl.load(words_ptr + (token >> 5), token < 32 * WORDS, other=0)
    return (words >> (token & 31)) & 1 != 0


@triton.jit
def _spread(
    row_ptr, token, first, ids_ptr, count, values_ptr,
    VOCAB_SIZE: tl.constexpr, CHUNK: tl.constexpr, BLOCK_LIST: tl.constexpr,
):  # fmt: skip
    """Return a chunk that is 0, but for each listed token's value, or 1. It is built in the row."""
    entry = tl.arange(0, BLOCK_LIST)
    ids = tl.load(ids_ptr + entry, entry < count, other=-1)
    is_here = (ids >= first) & (ids < tl.minimum(first + CHUNK, VOCAB_SIZE))
    values = 1.0 if values_ptr is None else tl.load(values_ptr + entry, is_here, other=0.0)
    tl.store(row_ptr + token, 0.0, token < VOCAB_SIZE)
    tl.debug_barrier()
    tl.store(row_ptr + ids, values, is_here)
    tl.debug_barrier()
    spread = tl.load(row_ptr + token, token < VOCAB_SIZE, other=0.0)
    tl.debug_barrier()
    return spread


@triton.jit
def _adjust_kernel(
    logits_ptr, logits_stride, out_ptr, req_idx_ptr, inputs_ptr, grammar_idx_ptr, grammar_bits_ptr,
    num_allowed_ptr, allowed_ptr, num_biased_ptr, biased_ptr, biases_ptr,
    repetition_ptr, frequency_ptr, presence_ptr, prompt_bits_ptr, output_counts_ptr,
    VOCAB_SIZE: tl.constexpr, TABLE_SIZE: tl.constexpr, WIDTH: tl.constexpr,
    MAX_ALLOWED: tl.constexpr, MAX_BIASED: tl.constexpr, BLOCK_LIST: tl.constexpr,
    CHUNK: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """The grid is (row, chunk). A model's head may have another size than the config's tables."""
    WORDS: tl.constexpr = (TABLE_SIZE + 31) // 32
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK
    request, drafts = row // WIDTH, (row % WIDTH).to(tl.int32)
    token = first + tl.arange(0, CHUNK)
    is_token = token < VOCAB_SIZE
    logits_ptr += row * logits_stride
    out_ptr += row * VOCAB_SIZE
    pdl_wait_and_trigger(USE_PDL)

    logits = tl.load(logits_ptr + token, is_token, other=0.0).to(tl.float32)
    req_idx = tl.load(req_idx_ptr + request).to(tl.int64)
    if req_idx >= 0:
        grammar = tl.load(grammar_idx_ptr + request).to(tl.int64)
        if grammar >= 0:
            fits = _load_bits(grammar_bits_ptr + (grammar * WIDTH + drafts) * WORDS, token, WORDS)
            logits = tl.where(fits, logits, NEG_INF)
            tl.store(logits_ptr + token, logits.to(logits_ptr.dtype.element_ty), is_token)

        num_allowed = tl.load(num_allowed_ptr + req_idx)
        if num_allowed > 0:
            is_allowed = _spread(
                out_ptr, token, first, allowed_ptr + req_idx * MAX_ALLOWED, num_allowed, None,
                VOCAB_SIZE, CHUNK, BLOCK_LIST,
            )  # fmt: skip
            logits = tl.where(is_allowed != 0, logits, NEG_INF)
        num_biased = tl.load(num_biased_ptr + req_idx)
        if num_biased > 0:
            logits += _spread(
                out_ptr, token, first, biased_ptr + req_idx * MAX_BIASED, num_biased,
                biases_ptr + req_idx * MAX_BIASED, VOCAB_SIZE, CHUNK, BLOCK_LIST,
            )  # fmt: skip

        repetition = tl.load(repetition_ptr + req_idx)
        frequency, presence = tl.load(frequency_ptr + req_idx), tl.load(presence_ptr + req_idx)
        if (repetition != 1.0) | (frequency != 0.0) | (presence != 0.0):
            counts_ptr = output_counts_ptr + req_idx * TABLE_SIZE
            counts = tl.load(counts_ptr + token, token < TABLE_SIZE, other=0)
            for back in range(drafts):
                counts += (token == tl.load(inputs_ptr + row - back)).to(tl.int32)
            if repetition != 1.0:
                in_prompt = _load_bits(prompt_bits_ptr + req_idx * WORDS, token, WORDS)
                factor = tl.where(logits > 0, 1.0 / repetition, repetition)
                logits = tl.where(in_prompt | (counts > 0), logits * factor, logits)
            logits -= frequency * counts.to(tl.float32)
            logits -= tl.where(counts > 0, presence, 0.0)
    tl.store(out_ptr + token, logits, is_token)


@triton.jit
def _ban_stops(
    row_ptr, stops_ptr, count, may_stop_early,
    VOCAB_SIZE: tl.constexpr, BLOCK_STOPS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    entry = tl.arange(0, BLOCK_STOPS)
    stops = tl.load(stops_ptr + entry, entry < count, other=-1)
    is_stop = (stops >= 0) & (stops < VOCAB_SIZE)
    before = tl.load(row_ptr + stops, is_stop, other=NEG_INF)
    tl.debug_barrier()
    tl.store(row_ptr + stops, NEG_INF, is_stop)
    tl.debug_barrier()
    if may_stop_early != 0:
        first, best = 0, tl.full([], NEG_INF, tl.float32)
        while (first < VOCAB_SIZE) & (best == NEG_INF):
            token = first + tl.arange(0, CHUNK)
            best = tl.max(tl.load(row_ptr + token, token < VOCAB_SIZE, other=NEG_INF))
            first += CHUNK
        tl.debug_barrier()
        tl.store(row_ptr + stops, before, is_stop & (best == NEG_INF) & (before < -NEG_INF))
        tl.debug_barrier()


@triton.jit
def _ban_word_ends(
    row_ptr, offsets_ptr, words_ptr, count, history_end_ptr, input_ptr, drafts, generated,
    VOCAB_SIZE: tl.constexpr, BLOCK_WORDS: tl.constexpr,
):  # fmt: skip
    """Rule out the last token of each word whose other tokens end the output.

    The newest `drafts` tokens of that end at `input_ptr`, and the others before `history_end_ptr`.
    """
    for first in range(0, count, BLOCK_WORDS):
        word = first + tl.arange(0, BLOCK_WORDS)
        last = tl.load(offsets_ptr + word + 1, word < count, other=0) - 1
        prefix = last - tl.load(offsets_ptr + word, word < count, other=0)
        matches = (prefix >= 0) & (prefix <= generated)
        for back in range(tl.max(tl.where(matches, prefix, 0))):
            draft = tl.load(input_ptr - back, back < drafts, other=0).to(tl.int32)
            seen = draft + tl.load(history_end_ptr - 1 - back, back >= drafts, other=0)
            wanted = tl.load(words_ptr + last - 1 - back, matches & (back < prefix), other=0)
            matches &= (back >= prefix) | (wanted == seen)
        banned = tl.load(words_ptr + last, matches, other=-1)
        tl.store(row_ptr + banned, NEG_INF, (banned >= 0) & (banned < VOCAB_SIZE))


@triton.jit
def _ban_kernel(
    out_ptr, req_idx_ptr, inputs_ptr, positions_ptr,
    num_stops_ptr, stops_ptr, min_lengths_ptr, may_stop_early_ptr,
    num_words_ptr, offsets_ptr, words_ptr, prompt_lengths_ptr, token_ids_ptr, max_len,
    VOCAB_SIZE: tl.constexpr, WIDTH: tl.constexpr, MAX_STOPS: tl.constexpr,
    MAX_OFFSETS: tl.constexpr, MAX_WORD_TOKENS: tl.constexpr, BLOCK_STOPS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr, CHUNK: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """The grid is (row,)."""
    row = tl.program_id(0).to(tl.int64)
    out_ptr += row * VOCAB_SIZE
    pdl_wait_and_trigger(USE_PDL)

    req_idx = tl.load(req_idx_ptr + row // WIDTH).to(tl.int64)
    if req_idx >= 0:
        length = tl.load(positions_ptr + row).to(tl.int32) + 1
        num_stops = tl.load(num_stops_ptr + req_idx)
        if (num_stops > 0) & (length < tl.load(min_lengths_ptr + req_idx)):
            _ban_stops(
                out_ptr, stops_ptr + req_idx * MAX_STOPS, num_stops,
                tl.load(may_stop_early_ptr + req_idx), VOCAB_SIZE, BLOCK_STOPS, CHUNK,
            )  # fmt: skip
        _ban_word_ends(
            out_ptr, offsets_ptr + req_idx * MAX_OFFSETS, words_ptr + req_idx * MAX_WORD_TOKENS,
            tl.load(num_words_ptr + req_idx), token_ids_ptr + req_idx * max_len + length,
            inputs_ptr + row, (row % WIDTH).to(tl.int32),
            length - tl.load(prompt_lengths_ptr + req_idx), VOCAB_SIZE, BLOCK_WORDS,
        )  # fmt: skip


@replaceable
def apply_rules(
    logits: torch.Tensor,
    rules: SamplingRules,
    grammars: Grammars,
    req_indices: torch.Tensor,
    inputs: torch.Tensor,
    positions: torch.Tensor,
) -> torch.Tensor:
    """Return [rows, vocabulary] logits in fp32, with each request's rules applied.

    Each entry of `req_indices` has the same number of rows; -1 is padding. A row's `inputs` entry
    is the token that it follows, at its entry of `positions`. Grammars also mask `logits` itself,
    since vLLM's log-probabilities are taken after those and before all other rules.
    """
    runtime, (rows, vocab_size) = runtime_for("logits", logits), logits.shape
    tile = runtime.tiles.vocabulary(vocab_size, runtime.limits)
    out = logits.new_empty((rows, vocab_size), dtype=torch.float32)
    max_allowed, max_biased, max_stops = (
        each.tokens.shape[1] for each in (rules.allowed, rules.biased, rules.stops)
    )
    options = {"VOCAB_SIZE": vocab_size, "WIDTH": rows // len(req_indices), "CHUNK": tile.columns}
    options |= {"num_warps": tile.warps, **runtime.launch_options}
    _adjust_kernel[(rows, ceil_div(vocab_size, tile.columns))](
        logits, logits.stride(0), out, req_indices, inputs, *grammars,
        *rules.allowed, *rules.biased, rules.biases, *rules.penalties,
        TABLE_SIZE=rules.penalties.output_counts.shape[1], MAX_ALLOWED=max_allowed,
        MAX_BIASED=max_biased, BLOCK_LIST=next_power_of_2(max(max_allowed, max_biased)), **options,
    )  # fmt: skip
    _ban_kernel[(rows,)](
        out, req_indices, inputs, positions, *rules.stops, rules.min_lengths, rules.may_stop_early,
        *rules.bad_words, rules.prompt_lengths, rules.token_ids, rules.token_ids.shape[1],
        MAX_STOPS=max_stops, MAX_OFFSETS=rules.bad_words.offsets.shape[1],
        MAX_WORD_TOKENS=rules.bad_words.tokens.shape[1], BLOCK_STOPS=next_power_of_2(max_stops),
        BLOCK_WORDS=_BLOCK_WORDS, **options,
    )  # fmt: skip
    return out
