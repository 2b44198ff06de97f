"""Sampling's formulas in plain torch, unrounded."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from vllm_plugin.ops.precision import wide_dtype, widen
from vllm_plugin.ops.shapes import MIN_NORMAL


def _ranked(logits: torch.Tensor) -> torch.Tensor:
    """Return a copy in which NaN is minus infinity."""
    return widen(logits).masked_fill(logits.isnan(), -torch.inf)


def count_tokens(tokens: Sequence[int], row: torch.Tensor) -> torch.Tensor:
    """Count how often each token of a row of logits is listed."""
    known = np.array([token for token in tokens if 0 <= token < len(row)], np.int64)
    return widen(torch.from_numpy(np.bincount(known, minlength=len(row)))).to(row.device)


def apply_rules(
    logits: torch.Tensor,
    prompt: Sequence[int],
    output: Sequence[int],
    *,
    allowed: Sequence[int] = (),
    biases: Mapping[int, float] | None = None,
    repetition: float = 1.0,
    frequency: float = 0.0,
    presence: float = 0.0,
    stops: Sequence[int] = (),
    may_stop_early: bool = False,
    bad_words: Sequence[Sequence[int]] = (),
    output_counts: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return one row of logits after a request's rules. `stops` are ruled out for `min_tokens`.

    `output_counts` are those of each token in `output`, if they are at hand.
    """
    logits = logits.to(wide_dtype(), copy=True)
    counts = count_tokens(output, logits) if output_counts is None else widen(output_counts)
    if allowed:
        logits.masked_fill_(count_tokens(allowed, logits) == 0, -torch.inf)
    for token, bias in (biases or {}).items():
        logits[token : token + 1] += bias
    penalised = torch.where(logits > 0, logits / repetition, logits * repetition)
    logits = penalised.where(count_tokens(prompt, logits) + counts > 0, logits)
    logits -= frequency * counts + presence * counts.sign()
    without_stops = logits.masked_fill(count_tokens(stops, logits) > 0, -torch.inf)
    if not may_stop_early or without_stops.max() > -torch.inf:
        logits = without_stops
    for *start, last in bad_words:
        if len(start) <= len(output) and start == list(output[len(output) - len(start) :]):
            logits[last : last + 1] = -torch.inf
    return logits


def filtered_probabilities(
    logits: torch.Tensor, temperature: float, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0
) -> torch.Tensor:
    """Return one row's distribution after temperature, top-k, min-p and top-p, by sorting it."""
    ranked, order = _ranked(logits).sort(descending=True, stable=True)
    shifted = torch.where(ranked == ranked[0], 0, ranked - ranked[0])
    weights = torch.where(shifted == -torch.inf, 0, (shifted / temperature).exp())
    weights[weights < min(min_p, 1)] = 0
    if top_k > 0:
        weights[top_k:] = 0
    if top_p < 1:
        weights[1:] *= weights.cumsum(0)[:-1] < top_p * weights.sum()
    weights = weights[order.argsort()]
    return weights / weights.sum()


def gumbel_noise(seeds: torch.Tensor, positions: torch.Tensor, vocabulary: int) -> torch.Tensor:
    """Return [rows, vocabulary] Gumbel noise, from MurmurHash3 of each (seed, position, token)."""
    seed, position = (t.cpu().long().numpy()[:, None] for t in (seeds, positions))
    state = np.zeros(1, np.uint32)
    for part in seed, seed >> 32, position, np.arange(vocabulary):
        word = part.astype(np.uint32) * np.uint32(0xCC9E2D51)
        state = state ^ (word << 15 | word >> 17) * np.uint32(0x1B873593)
        state = (state << 13 | state >> 19) * np.uint32(5) + np.uint32(0xE6546B64)
    state ^= 16
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        state = (state ^ state >> shift) * np.uint32(factor)
    return widen(torch.from_numpy(-np.log(-np.log1p(-(state + 0.5) / 2**32)))).to(seeds.device)


def sample(
    logits: torch.Tensor,
    temperature: torch.Tensor,
    top_k: torch.Tensor,
    top_p: torch.Tensor,
    seeds: torch.Tensor,
    positions: torch.Tensor,
    *,
    min_p: torch.Tensor | None = None,
) -> torch.Tensor:
    scores = _ranked(logits)
    params = temperature, top_k, top_p, torch.zeros_like(top_p) if min_p is None else min_p
    for row, row_params in enumerate(zip(*(values.tolist() for values in params), strict=True)):
        if row_params[0] >= MIN_NORMAL and scores[row].max() > -torch.inf:
            (noise,) = gumbel_noise(seeds[row, None], positions[row, None], logits.shape[1])
            scores[row] = filtered_probabilities(logits[row], *row_params).log() + noise
    return scores.argmax(1)


def log_probabilities(
    logits: torch.Tensor, tokens: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    logits = _ranked(logits)
    outside = (tokens < 0) | (tokens >= logits.shape[1])
    columns = tokens.masked_fill(outside, 0)
    first = logits.gather(1, columns[:, :1]).masked_fill(outside[:, :1], -torch.inf)
    shifted = (logits - logits.amax(1, keepdim=True)).masked_fill(logits == torch.inf, 0)
    chosen = shifted.gather(1, columns).masked_fill(outside, -torch.inf)
    return chosen - shifted.logsumexp(1, keepdim=True), (logits >= first).sum(1)
