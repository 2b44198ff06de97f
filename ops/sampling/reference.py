"""Sampling in plain float64 torch, for checking the kernels."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch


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
) -> torch.Tensor:
    """Return one row of logits after a request's rules. `stops` are ruled out for `min_tokens`."""
    logits, ids = logits.double().clone(), torch.arange(len(logits), device=logits.device)

    def count(tokens: Sequence[int]) -> torch.Tensor:
        return ids.new_tensor(tokens).bincount(minlength=len(ids)).double()

    if allowed:
        logits[count(allowed) == 0] = -torch.inf
    for token, bias in (biases or {}).items():
        logits[token] += bias
    penalised = torch.where(logits > 0, logits / repetition, logits * repetition)
    logits = penalised.where(count([*prompt, *output]) > 0, logits)
    logits -= frequency * count(output) + presence * count(output).sign()
    without_stops = logits.where(count(stops) == 0, -torch.inf)
    if not may_stop_early or without_stops.max() > -torch.inf:
        logits = without_stops
    for *start, last in bad_words:
        if len(start) <= len(output) and start == list(output[len(output) - len(start) :]):
            logits[last] = -torch.inf
    return logits


def filtered_probabilities(
    logits: torch.Tensor, temperature: float, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0
) -> torch.Tensor:
    """Return one row's distribution after temperature, top-k, min-p and top-p, by sorting it."""
    ranked, order = (
        logits.double()
        .nan_to_num(-torch.inf, torch.inf, -torch.inf)
        .sort(descending=True, stable=True)
    )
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
    return torch.from_numpy(-np.log(-np.log1p(-(state + 0.5) / 2**32))).to(seeds.device)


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
    scores = logits.double().nan_to_num(-torch.inf, torch.inf, -torch.inf)
    noise = gumbel_noise(seeds, positions, logits.shape[1])
    params = temperature, top_k, top_p, torch.zeros_like(top_p) if min_p is None else min_p
    for row, row_params in enumerate(zip(*(values.tolist() for values in params), strict=True)):
        if row_params[0] >= torch.finfo(torch.float32).tiny:
            scores[row] = filtered_probabilities(logits[row], *row_params).log() + noise[row]
    return scores.argmax(1)
