"""Checks of sampling, its rules, log-probabilities and the verification of drafts."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from vllm_plugin import ops
from vllm_plugin.conformance.bench import Bench
from vllm_plugin.conformance.check import Check
from vllm_plugin.ops.sampling.rules import BadWords, Grammars, Penalties, SamplingRules, TokenList

_VOCABULARY = 9000
_STALE = 77  # what an earlier request left beyond a list's length
# Each request has the prompt 3 4, the output 5 6 5, and the draft 8, and so two rows of logits.
_PROMPT, _OUTPUT, _DRAFT = [3, 4], [5, 6, 5], 8
_RULES: list[dict[str, Any]] = [
    {"allowed": [31, 32, 8999], "biased": [32, 40], "biases": [2.5, -1.0]},
    {"repetition": 1.5, "frequency": 0.25, "presence": -0.75},
    {"stops": [2, 4100], "min_length": 6},  # Only its first row is too early to stop.
    {"allowed": [2], "stops": [2], "min_length": 9, "may_stop_early": 1},
    {"bad_words": [[9], [6, 5, 10], [5, 8, 11], [4, 5, 6, 5, 12], [7, 13]]},
]


def _ints(values: Sequence[Any], dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype)


def _table(rows: Iterable[Sequence[float]], dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.tensor([[*row, *[_STALE] * (16 - len(row))] for row in rows], dtype=dtype)


def _bits(flags: torch.Tensor) -> torch.Tensor:
    padded = torch.nn.functional.pad(flags, (0, -flags.shape[-1] % 32))
    return torch.from_numpy(np.packbits(padded.numpy(), -1, "little").view(np.int32))


def _logits(bench: Bench, rows: int, std: float = 1.0) -> torch.Tensor:
    """The engine's are a slice of the head's result, whose width is padded."""
    return bench.randn(rows, _VOCABULARY + 8, std=std)[:, :_VOCABULARY]


def _make_rules() -> SamplingRules:
    def each(name: str, default: Any = ()) -> list[Any]:
        return [request.get(name, default) for request in _RULES]

    def token_list(name: str) -> TokenList:
        return TokenList(_ints([len(tokens) for tokens in each(name)]), _table(each(name)))

    def counts(tokens: list[int]) -> torch.Tensor:
        return _ints(tokens).bincount(minlength=_VOCABULARY).int().repeat(len(_RULES), 1)

    words = each("bad_words")
    return SamplingRules(
        allowed=token_list("allowed"),
        biased=token_list("biased"),
        biases=_table(each("biases"), torch.float32),
        penalties=Penalties(
            torch.tensor(each("repetition", 1.0)),
            torch.tensor(each("frequency", 0.0)),
            torch.tensor(each("presence", 0.0)),
            _bits(counts(_PROMPT) > 0),
            counts(_OUTPUT),
        ),
        stops=token_list("stops"),
        min_lengths=_ints(each("min_length", 0)),
        may_stop_early=_ints(each("may_stop_early", 0)),
        bad_words=BadWords(
            _ints([len(listed) for listed in words]),
            _table([0, *itertools.accumulate(map(len, listed))] for listed in words),
            _table(list(itertools.chain(*listed)) for listed in words),
        ),
        prompt_lengths=_ints([len(_PROMPT)] * len(_RULES)),
        token_ids=_table([_PROMPT + _OUTPUT] * len(_RULES)),
    )


def _apply_rules(bench: Bench) -> None:
    """The last two requests of the batch have grammars too."""
    order, length = [4, 2, -1, 0, 3, 1, 4, 1], len(_PROMPT + _OUTPUT)
    grammars = Grammars(_ints([-1] * 6 + [1, 0]), _bits(torch.rand(2, 2, _VOCABULARY) < 0.5))
    by_row = order, [_OUTPUT[-1], _DRAFT] * len(order), [length - 1, length] * len(order)
    bench.compare(
        ops.apply_rules, _logits(bench, 2 * len(order)),
        _make_rules(), grammars, *(_ints(each, torch.int64) for each in by_row),
        returns=torch.float32,
    )  # fmt: skip


def _sample(bench: Bench) -> None:
    rows = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 20, 1, 0), (1, 0, 0.03, 0), (2, 50, 0.8, 0.1)]
    temperature, top_k, top_p, min_p = torch.tensor([*rows, (1, 0, 1, 0.3)] * 2).T.contiguous()
    seeds, positions = torch.randint(1 << 62, (12,)), torch.randint(99, (12,))
    arguments = _logits(bench, 12), temperature, top_k.int(), top_p, seeds, positions
    bench.compare(ops.sample, *arguments)
    bench.compare(ops.sample, *arguments, min_p=min_p, slots=torch.randperm(12) - 1)


def _log_probabilities(bench: Bench) -> None:
    logits, tokens = _logits(bench, 3, std=3), torch.randint(_VOCABULARY, (3, 5))
    tokens[1, 3] = -1
    bench.compare(ops.log_probabilities, logits, tokens, returns=torch.float32)


def _accept_drafts(bench: Bench) -> None:
    """All drafts stand, the second falls, the first falls, there are none, and padding."""
    sampled = _ints([1, 2, 3, 4, 5, 6, 7, 8, 9], torch.int64)
    inputs = _ints([0, 1, 2, 0, 4, 9, 0, -1, 0], torch.int64)
    bench.compare(ops.accept_drafts, sampled, inputs, _ints([0, 3, 6, 8, 9, 9]), 3)


CHECKS = [
    Check("apply_rules", _apply_rules),
    Check("sample", _sample),
    Check("log_probabilities", _log_probabilities),
    Check("accept_drafts", _accept_drafts, dtypes=(torch.float32,)),
]
