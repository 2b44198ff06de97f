"""Sampling, its rules and the verification of drafts on torch."""

import itertools
from typing import Any

import torch

from vllm_plugin.ops.precision import wide_dtype
from vllm_plugin.ops.sampling import reference
from vllm_plugin.ops.sampling.drafts import Verdict
from vllm_plugin.ops.sampling.rules import Grammars, SamplingRules, TokenList


def sample(
    logits: torch.Tensor,
    temperature: torch.Tensor,
    top_k: torch.Tensor,
    top_p: torch.Tensor,
    seeds: torch.Tensor,
    positions: torch.Tensor,
    *,
    min_p: torch.Tensor | None = None,
    slots: torch.Tensor | None = None,
) -> torch.Tensor:
    if slots is not None:
        exists = (slots >= 0) & (slots < len(temperature))

        def by_row(values: torch.Tensor) -> torch.Tensor:
            padded = torch.cat([values, values.new_zeros(1)])  # Temperature 0 is greedy.
            return padded[slots.long().where(exists, len(values))]

        temperature, top_k, top_p, seeds = map(by_row, (temperature, top_k, top_p, seeds))
        min_p = None if min_p is None else by_row(min_p)
    return reference.sample(logits, temperature, top_k, top_p, seeds, positions, min_p=min_p)


def accept_drafts(
    sampled: torch.Tensor, inputs: torch.Tensor, starts: torch.Tensor, width: int
) -> Verdict:
    drawn, drafts, tokens, counts = sampled.tolist(), inputs.tolist(), [], []
    for start, end in itertools.pairwise(starts.tolist()):
        last = min(end, start + width)
        stop = next((row for row in range(start + 1, last) if drafts[row] != drawn[row - 1]), last)
        tokens.append(drawn[start:stop] + [-1] * (start + width - stop))
        counts.append([stop - start, end - stop])
    num_sampled, num_rejected = sampled.new_tensor(counts, dtype=torch.int32).view(-1, 2).unbind(1)
    new_tokens = sampled.new_tensor(tokens).view(-1, width)
    return Verdict(new_tokens, num_sampled.contiguous(), num_rejected.contiguous())


def _fitted(table_row: torch.Tensor, size: int) -> torch.Tensor:
    """Cut or pad with zeros a row by token, since a head may have another size than the tables."""
    return torch.cat([table_row[:size], table_row.new_zeros(max(size - len(table_row), 0))])


def _flags(words: torch.Tensor, size: int) -> torch.Tensor:
    """Unpack int32 words into a bool for each of `size` tokens."""
    shifts = torch.arange(32, dtype=words.dtype, device=words.device)
    return _fitted((words[:, None] >> shifts & 1).flatten(), size) != 0


def _rules_of(rules: SamplingRules, index: int, length: int, drafts: list[int]) -> dict[str, Any]:
    """Read a request's lists as options of `reference.apply_rules`, for a row of this `length`."""

    def listed(tokens: TokenList) -> list[int]:
        return tokens.tokens[index, : int(tokens.lengths[index])].tolist()

    words, penalties = rules.bad_words, rules.penalties
    ends = words.offsets[index, : int(words.counts[index]) + 1].tolist()
    spelt = words.tokens[index].tolist()
    before_drafts = rules.token_ids[index, int(rules.prompt_lengths[index]) : length - len(drafts)]
    return {
        "output": before_drafts.tolist() + drafts,
        "allowed": listed(rules.allowed),
        "biases": dict(zip(listed(rules.biased), rules.biases[index].tolist(), strict=False)),
        "repetition": float(penalties.repetition[index]),
        "frequency": float(penalties.frequency[index]),
        "presence": float(penalties.presence[index]),
        "stops": listed(rules.stops) if length < int(rules.min_lengths[index]) else [],
        "may_stop_early": bool(rules.may_stop_early[index]),
        "bad_words": [spelt[start:end] for start, end in itertools.pairwise(ends) if start < end],
    }


def apply_rules(
    logits: torch.Tensor,
    rules: SamplingRules,
    grammars: Grammars,
    req_indices: torch.Tensor,
    inputs: torch.Tensor,
    positions: torch.Tensor,
) -> torch.Tensor:
    (rows, size), out = logits.shape, logits.to(wide_dtype(), copy=True).contiguous()
    width, followed, lengths = rows // len(req_indices), inputs.tolist(), (positions + 1).tolist()
    indices, grammar_indices = req_indices.tolist(), grammars.indices.tolist()
    for row in range(rows):
        request, num_drafts = divmod(row, width)
        if (index := indices[request]) < 0:
            continue
        if (grammar := grammar_indices[request]) >= 0:
            logits[row].masked_fill_(~_flags(grammars.bits[grammar, num_drafts], size), -torch.inf)
        drafts = followed[row + 1 - num_drafts : row + 1]
        counts = _fitted(rules.penalties.output_counts[index], size)
        prompt = _flags(rules.penalties.prompt_bits[index], size).nonzero()[:, 0].tolist()
        out[row] = reference.apply_rules(
            logits[row],
            prompt,
            output_counts=counts + reference.count_tokens(drafts, logits[row]),
            **_rules_of(rules, index, lengths[row], drafts),
        )
    return out
