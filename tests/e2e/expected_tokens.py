"""What a seeded request of the random schedule must get, from Transformers' logits in float64."""

import re

import pytest
import regex
import torch

from tests.e2e.random_schedule import DONE, END, THINK, A, C, spell
from vllm_plugin.ops.sampling import reference

_DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


def _after_grammar(logits, output, pattern):
    text, fits = spell(output), torch.zeros_like(logits, dtype=torch.bool)
    for token in range(A, DONE + 1):
        fits[token] = bool(regex.fullmatch(pattern, text + spell([token]), partial=True))
    fits[END] = bool(re.fullmatch(pattern, text))
    return logits.where(fits, -torch.inf)


def _after_rules(logits, prompt, output, settings):
    logits = reference.apply_rules(
        logits, prompt, output,
        allowed=settings.get("allowed_token_ids", ()),
        biases=settings.get("logit_bias", {}),
        repetition=settings.get("repetition_penalty", 1.0),
        frequency=settings.get("frequency_penalty", 0.0),
        presence=settings.get("presence_penalty", 0.0),
        stops=[END] if len(output) < settings.get("min_tokens", 0) else [],
        may_stop_early="regex" in settings,
        bad_words=[[A + "abc".index(c) for c in word] for word in settings.get("bad_words", ())],
    )  # fmt: skip
    if (budget := settings.get("thinking_token_budget")) is not None:
        tokens = prompt + output
        thoughts = tokens[::-1].index(THINK)
        if thoughts >= budget and "c>" not in spell(tokens[-thoughts:]):
            logits[DONE if tokens[-1] == C else C] = 1e9
    return logits


def assert_seeded_tokens(transformers, requests):
    """Returns how many tokens it has checked."""
    for name, request in requests.items():
        settings, prompt, tokens = request["settings"], request["prompt"], request["tokens"]
        if not tokens:
            continue
        with torch.inference_mode():
            rows = transformers(torch.tensor([prompt + tokens[:-1]])).logits[0, -len(tokens) :]
        rows = list(rows.double())
        if pattern := settings.get("regex"):
            rows = [_after_grammar(row, tokens[:i], pattern) for i, row in enumerate(rows)]
        ruled = [_after_rules(row, prompt, tokens[:i], settings) for i, row in enumerate(rows)]
        given = {k: torch.full((len(tokens),), settings.get(k, v)) for k, v in _DEFAULTS.items()}
        positions = torch.arange(len(tokens)) + len(prompt) - 1
        seeds = torch.full_like(positions, int(name))
        expected = reference.sample(torch.stack(ruled), **given, seeds=seeds, positions=positions)
        assert tokens == expected.tolist(), settings

        wants_scores = "logprobs" in settings or "logprob_token_ids" in settings
        assert len(request["scores"]) == wants_scores * len(tokens)
        for row, token, at in zip(rows, tokens, request["scores"], strict=False):
            row = row.log_softmax(0)
            assert at == pytest.approx({each: row[each].item() for each in at}, abs=2e-4)
            best = row.topk(min(settings.get("logprobs", 0), int(row.isfinite().sum()))).indices
            assert {token, *best.tolist(), *settings.get("logprob_token_ids", ())} <= at.keys()
    return sum(len(request["tokens"]) for request in requests.values())
