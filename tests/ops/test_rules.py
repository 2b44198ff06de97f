"""Sampling rules and the verification of drafts."""

import itertools
import random

import numpy as np
import pytest
import scipy.stats
import torch

from tests.ops.helpers import ints, randn
from tests.support import DEVICE, ON_GPU
from vllm_plugin import ops
from vllm_plugin.ops.sampling import reference
from vllm_plugin.ops.sampling.drafts import accept_drafts
from vllm_plugin.ops.sampling.rules import (
    BadWords,
    Grammars,
    Penalties,
    SamplingRules,
    TokenList,
    apply_rules,
)

VOCABULARY = 700  # three chunks, the last of them short, and no multiple of 32
FEW = [0, 31, 32, 255, 256, 699]  # at the edges of words and chunks
STALE = 256  # what an earlier request left beyond a list's length


def table(rows, width, dtype=torch.int32):
    padded = [[*row, *[STALE] * (width - len(row))] for row in rows]
    return torch.tensor(padded, dtype=dtype, device=DEVICE)


def bits(token_sets, size):
    flags = np.zeros((len(token_sets), -(-size // 32) * 32), bool)
    for row, tokens in zip(flags, token_sets, strict=True):
        row[list(tokens)] = True
    return torch.from_numpy(np.packbits(flags, 1, "little").view(np.int32)).to(DEVICE)


def make_rules(requests, size):
    def each(name, default=()):
        return [request.get(name, default) for request in requests]

    def token_list(name):
        return TokenList(ints(list(map(len, each(name)))), table(each(name), 40))

    words = each("bad_words")
    offsets = [list(itertools.accumulate(map(len, row), initial=0)) for row in words]
    counts = [ints(output, torch.int64).bincount(minlength=size) for output in each("output")]
    penalties = each("repetition", 1), each("frequency", 0), each("presence", 0)
    return SamplingRules(
        token_list("allowed"),
        token_list("biases"),
        table([biases.values() for biases in each("biases", {})], 40, torch.float32),
        Penalties(
            *table(penalties, len(requests), torch.float32),
            bits(each("prompt"), size),
            torch.stack(counts).int(),
        ),
        token_list("stops"),
        ints([len(request["prompt"]) + request.get("min_tokens", 0) for request in requests]),
        ints(each("may_stop_early", 0)),
        BadWords(
            ints(list(map(len, words))),
            table(offsets, 200),
            table([list(itertools.chain(*row)) for row in words], 900),
        ),
        ints(list(map(len, each("prompt")))),
        table([request["prompt"] + request["output"] for request in requests], 30),
    )


def check(requests, order, dtype=torch.float32, table_size=VOCABULARY):
    """A request has `drafts`, and may have a `grammar`: the tokens allowed in each of its rows."""
    width = 1 + len(requests[0]["drafts"])
    batch = [requests[index] for index in order]
    logits = randn(len(order) * width, VOCABULARY + 9, dtype=dtype)[:, 4:-5]
    masked = logits.clone()
    inputs = [token for each in batch for token in (each["output"][-1], *each["drafts"])]
    positions = [len(e["prompt"] + e["output"]) - 1 + i for e in batch for i in range(width)]
    masks = [row for each in requests for row in each.get("grammar", [[]] * width)]
    grammars = Grammars(
        ints([index if "grammar" in requests[index] else -1 for index in order]),
        bits(masks, table_size).unflatten(0, (-1, width)),
    )
    batch_tensors = (ints(each, torch.int64) for each in (order, inputs, positions))
    out = apply_rules(logits, make_rules(requests, table_size), grammars, *batch_tensors)

    for row, (index, drafts) in enumerate(itertools.product(order, range(width))):
        expected = masked[row]
        if index >= 0:
            rules = dict(requests[index])
            output = rules.pop("output") + rules.pop("drafts")[:drafts]
            if grammar := rules.pop("grammar", None):
                expected[list(set(range(VOCABULARY)) - set(grammar[drafts]))] = -torch.inf
            if len(output) >= rules.pop("min_tokens", 0):
                rules.pop("stops", None)
            expected = reference.apply_rules(expected, rules.pop("prompt"), output, **rules)
        torch.testing.assert_close(out[row], expected.float())
    assert torch.equal(logits, masked)
    return out


def random_request(generator, drafts):
    def some(least, most):
        return generator.choices(FEW, k=generator.randint(least, most))

    request = {"prompt": some(1, 3), "output": some(1, 4), "drafts": some(drafts, drafts)}
    rules = {
        "allowed": some(3, 9),
        "biases": {token: generator.uniform(-5, 5) for token in some(1, 4)},
        "repetition": generator.uniform(0.5, 2),
        "frequency": generator.uniform(-2, 2),
        "presence": generator.uniform(-2, 2),
        "bad_words": [some(1, 1), *(some(2, 4) for _ in range(generator.choice([9, 150])))],
        "grammar": [some(1, 5) for _ in range(1 + drafts)],
    }
    request |= {name: rule for name, rule in rules.items() if generator.random() < 0.4}
    if generator.random() < 0.5:
        request |= {"stops": list(set(some(1, 6))), "min_tokens": generator.randint(1, 7)}
        request["may_stop_early"] = "grammar" in request
    return request


@pytest.mark.parametrize(
    ("drafts", "dtype", "table_size"),
    [(0, torch.float32, VOCABULARY), (2, torch.bfloat16, VOCABULARY), (1, torch.float16, 768)],
)
def test_rules_in_any_mix_equal_the_reference(small_chunks, drafts, dtype, table_size):
    generator = random.Random(drafts)
    requests = [random_request(generator, drafts) for _ in range(200 if ON_GPU else 12)]
    order = generator.sample([-1, *range(len(requests))], len(requests))
    check(requests, order, dtype, table_size)


@pytest.mark.parametrize(("other", "left"), [([], [31]), ([699], [699])])
def test_min_tokens_yields_only_where_a_grammar_leaves_nothing_else(small_chunks, other, left):
    request = {"prompt": [0], "output": [32], "drafts": [], "grammar": [[31, *other]]}
    request |= {"stops": [31, 255], "min_tokens": 5, "may_stop_early": 1}
    assert check([request], [0])[0].isfinite().nonzero().flatten().tolist() == left


def test_a_bad_word_may_span_output_and_drafts_but_not_the_prompt():
    request = {"prompt": [1], "output": [2, 3], "drafts": [4, 5]}
    request["bad_words"] = [[1, 2, 3, 10], [2, 3, 11], [3, 4, 12], [2, 3, 4, 5, 13], [5, 4, 14]]
    assert check([request], [0]).isinf().nonzero().tolist() == [[0, 11], [1, 12], [2, 13]]


def test_drafts_stand_up_to_the_first_that_differs():
    sampled = ints([5, 6, 7, 1, 2, 3, 9, 4, 8, 0, 3], torch.int64)
    inputs = ints([0, 5, 6, 0, 0, 2, 0, 0, 4, 0, -1])
    verdict = accept_drafts(sampled, inputs, ints([0, 3, 6, 7, 9, 11]), 3)
    assert verdict.tokens.tolist() == [[5, 6, 7], [1, -1, -1], [9, -1, -1], [4, 8, -1], [0, -1, -1]]
    assert verdict.num_sampled.tolist() == [3, 1, 1, 2, 1]
    assert verdict.num_rejected.tolist() == [0, 2, 0, 0, 1]


@pytest.mark.slow
def test_verified_tokens_follow_the_targets_distribution():
    """The first is independent of the draft, and the second of the draft having stood."""
    count, draft = 100_000 if ON_GPU else 1000, 1
    probabilities = torch.tensor([[0.2, 0.5, 0.2, 0.1], [0.1, 0.3, 0.2, 0.4]], dtype=torch.float64)
    logits, ones = probabilities.log().float().repeat(count, 1).to(DEVICE), ints([1] * 2 * count)
    seeds, positions = ints(range(count)).repeat_interleave(2), ints([7, 8] * count)
    sampled = ops.sample(logits, ones.float(), 0 * ones, ones.float(), seeds, positions)
    starts = ints(range(0, 2 * count + 1, 2))
    first, second = accept_drafts(sampled, draft * ones, starts, 2).tokens.cpu().T
    assert torch.equal(second >= 0, first == draft)
    for tokens, expected in zip((first, second[second >= 0]), probabilities, strict=True):
        seen = tokens.bincount(minlength=4)
        assert scipy.stats.chisquare(seen, expected * len(tokens)).pvalue > 0.001
