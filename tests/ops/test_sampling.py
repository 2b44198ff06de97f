import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.helpers import DTYPES, far_apart, ints, randn
from tests.support import DEVICE, ON_GPU
from vllm_plugin import ops
from vllm_plugin.ops import reference
from vllm_plugin.ops.samples import assert_rounded

GREEDY = (0, 0, 1, 0)  # temperature, top_k, top_p, min_p
FILTERS = [(1, 0, 1, 0), (0.7, 5, 1, 0), (1.3, 0, 0.7, 0), (1, 0, 1, 0.2), (1.5, 9, 0.8, 0.05)]


def arguments(rows, seeds=None):
    temperature, top_k, top_p, min_p = torch.tensor(rows, device=DEVICE).float().T.contiguous()
    if seeds is None:
        seeds = torch.randint(-(2**63), 2**63 - 1, (len(rows),), device=DEVICE)
    settings = {"temperature": temperature, "top_k": top_k.int(), "top_p": top_p, "min_p": min_p}
    return {**settings, "seeds": seeds, "positions": seeds.abs() % 200_000}


def check(logits, rows):
    given = arguments(rows)
    tokens = ops.sample(logits, **given)
    assert tokens.tolist() == reference.sample(logits, **given).tolist()
    return tokens


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([0, 0.01, 0.6, 1, 2]),
            st.sampled_from([0, 1, 3, 40, 700, 5000]),
            st.sampled_from([1, 0.95, 0.5, 0.01]),
            st.sampled_from([0, 0, 0.1, 1]),
        ),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from(DTYPES),
    st.sampled_from([0.05, 4]),
)
def test_any_mix_of_settings_gives_the_sorted_references_token(small_chunks, rows, dtype, spread):
    check(spread * randn(len(rows), 1001, dtype=dtype), rows)


@pytest.mark.parametrize("vocabulary", [1, 7, 151_936])
def test_vocabularies_of_any_size(vocabulary):
    rows = [GREEDY, *FILTERS, (1, 2000, 1, 0)] * (8 if ON_GPU else 1)
    check(2 * randn(len(rows), vocabulary), rows)


def chi_squared_p_value(tokens, probabilities):
    counts = torch.bincount(tokens, minlength=len(probabilities))
    possible = probabilities > 0
    assert not counts[~possible].any()
    expected = len(tokens) * probabilities[possible]
    statistic = ((counts[possible] - expected) ** 2 / expected).sum()
    return torch.special.gammaincc((possible.sum().double() - 1) / 2, statistic / 2)


@pytest.mark.parametrize("setting", FILTERS)
@pytest.mark.parametrize("varying", ["seeds", "positions"])
def test_frequencies_follow_the_exact_distribution(setting, varying):
    """The interpreter affords few samples, so the reference, which equals it, gives more."""
    logits = torch.linspace(1.5, -1.5, 12, device=DEVICE)[torch.randperm(12)]
    exact = reference.filtered_probabilities(logits, *setting)

    def take_samples(sample, count):
        given = arguments([setting] * count, torch.full((count,), 7, device=DEVICE))
        given[varying] = torch.arange(count, device=DEVICE)
        return sample(logits.expand(count, -1), **given)

    many = take_samples(ops.sample, 200_000) if ON_GPU else take_samples(reference.sample, 5000)
    few = take_samples(ops.sample, 150)
    assert torch.equal(few, many[:150])
    assert chi_squared_p_value(few, exact) > 1e-3
    assert chi_squared_p_value(many, exact) > 1e-3
    assert chi_squared_p_value(many, exact**1.3 / (exact**1.3).sum()) < 1e-3  # it can fail


@pytest.mark.parametrize(
    ("setting", "kept"),
    [
        (GREEDY, {5}),
        ((5, 1, 1, 0), {5}),
        ((5, 2, 1, 0), {5, 300}),
        ((5, 5, 1, 0), {5, 300, 301, 2, 270}),
        ((5, 0, 0, 0), {5}),
        ((5, 0, 1e-30, 0), {5}),
        ((5, 0, 0.3, 0), {5, 300}),
        ((5, 0, 0.6, 0), {5, 300, 301, 2}),
        ((5, 0, 1, 1), {5, 300, 301}),
        ((5, 2, 1, 1), {5, 300}),
        ((5, 5, 0.7, 1), {5, 300, 301}),
        ((5, 2, 0.5, 0), {5}),
        ((5, 4, 0.75, 0), {5, 300, 301}),  # of all seven, 0.75 would take five
    ],
)
@pytest.mark.parametrize("best", [1, 0, -3])
def test_ties_at_a_cutoff_go_to_the_lowest_ids(small_chunks, setting, kept, best):
    logits = torch.full((24, 600), -900.0, device=DEVICE)
    logits[:, [5, 300, 301]], logits[:, [2, 270, 280, 599]] = best, best - 1
    logits[:, 5] *= -1 if best == 0 else 1  # minus zero ties with zero
    probabilities = reference.filtered_probabilities(logits[0], setting[0] or 1e-9, *setting[1:])
    assert setting == GREEDY or set(probabilities.nonzero().flatten().tolist()) == kept
    rows = 24 if ON_GPU or best == 1 else 6
    assert set(check(logits[:rows], [setting] * rows).tolist()) <= kept


@pytest.mark.parametrize("levels", [1, 3, 40])
def test_rows_full_of_ties_give_the_sorted_references_token(small_chunks, levels):
    rows = [(2, k, p, m) for k in (0, 2, 50, 400) for p in (1, 0.83, 0.0123) for m in (0, 0.5)]
    check(torch.randint(levels, (len(rows), 700), device=DEVICE).bfloat16() / 4 - 1, rows)


@pytest.mark.parametrize("temperature", [1e-45, 1e-40, 2e-38, 1e-30, 1e-9, -1, torch.nan])
def test_a_vanishing_temperature_gives_the_best_token(small_chunks, temperature):
    logits = 9 * randn(5, 600, dtype=torch.float32)
    logits[::2] -= 99
    tokens = check(logits, [(temperature, *setting[1:]) for setting in FILTERS])
    assert torch.equal(tokens, logits.argmax(1))


@pytest.mark.parametrize("temperature", [1e30, 3e38, torch.inf])
def test_a_huge_temperature_samples_uniformly_from_the_best_ranked(small_chunks, temperature):
    logits = randn(5, 600, dtype=torch.float32)
    logits[:, ::2] = -torch.inf
    filters = [(0, 1, 0), (7, 1, 0), (0, 0.105, 0), (0, 1, 0.5), (2**30, 1, 0)]
    check(logits, [(temperature, *each) for each in filters])


@pytest.mark.parametrize("best", [3e38, torch.inf])
def test_logits_that_overflow_share_the_probability(small_chunks, best):
    logits = randn(16, 600, dtype=torch.float32)
    logits[:, [3, 590]], logits[:, 1], logits[:, 2] = best, 2e38, -3e38
    assert set(check(logits, [(0.5, 0, 1, 0), (0.5, 9, 0.9, 0.1)] * 8).tolist()) == {3, 590}
    assert check(logits[:3], [(0.5, 0, 0.4, 0)] * 3).tolist() == [3] * 3


def test_a_row_gives_the_same_token_alone_and_in_any_batch():
    logits, given = randn(6, 3000), arguments([GREEDY, *FILTERS])
    together = ops.sample(logits, **given)
    for order in [3], [5, 0, 2], [4, 4, 1]:
        part = {name: values[order] for name, values in given.items()}
        assert torch.equal(ops.sample(logits[order], **part), together[order])
        by_index = {**given, "positions": part["positions"], "slots": ints(order, torch.int64)}
        assert torch.equal(ops.sample(logits[order], **by_index), together[order])


@pytest.mark.parametrize("req_idx", [-1, -2, 1, 2**40])
def test_a_row_whose_request_index_is_out_of_range_is_greedy(req_idx):
    logits, given = randn(1, 500), arguments([(9, 0, 1, 0)] * 4)
    given = {name: values[2:3] for name, values in given.items()}
    assert (
        ops.sample(logits, **given, slots=ints([req_idx], torch.int64)) == logits.float().argmax()
    )


@pytest.mark.parametrize("setting", [GREEDY, *FILTERS])
def test_rows_of_nan_and_infinity_give_a_token_in_range(small_chunks, setting):
    logits = randn(6, 600, dtype=torch.float32)
    logits[0], logits[1], logits[2, 400] = torch.nan, -torch.inf, torch.inf
    logits[3], logits[4], logits[5] = torch.nan, -torch.inf, -3.3e38
    logits[3:5, 333] = -2.0
    tokens = ops.sample(logits, **arguments([setting] * 6)).tolist()
    assert tokens[:5] == [0, 0, 400, 333, 333]
    assert 0 <= tokens[5] < 600


def test_rows_that_are_views_beyond_32_bits():
    logits = far_apart(3, 500)
    tokens = check(logits, FILTERS[2:])[:, None]
    values, _ = ops.log_probabilities(logits, tokens)
    assert_rounded(values, logits.double().log_softmax(1).gather(1, tokens))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", [1, 300])
def test_logprobs_and_ranks(small_chunks, dtype, count):
    logits = 5 * randn(3, 1001, dtype=dtype) + 1000
    logits[1, :500] = -torch.inf
    tokens = torch.randint(1001, (3, count + 2), device=DEVICE)[:, 2:]
    tokens[1, 0] = 0
    values, ranks = ops.log_probabilities(logits, tokens)
    assert_rounded(values, logits.double().log_softmax(1).gather(1, tokens))
    assert torch.equal(ranks, (logits >= logits.gather(1, tokens[:, :1])).sum(1))


@pytest.mark.parametrize("token", [-1, -(2**40), 50, 2**32, 2**63 - 1])
def test_a_token_outside_the_vocabulary_has_no_probability(token):
    logits = randn(3, 50)[1:2]
    values, ranks = ops.log_probabilities(logits, ints([[token, 7, token]], torch.int64))
    assert values[0, ::2].tolist() == [-torch.inf] * 2
    assert_rounded(values[:, 1], logits.double().log_softmax(1)[:, 7])
    assert ranks.item() == 50


def test_logprobs_of_nan_and_infinity():
    inf, nan = torch.inf, torch.nan
    logits = ints([[inf, 1, inf], [2, nan, 2], [-inf, nan, -inf]], torch.float32)
    values, ranks = ops.log_probabilities(logits, ints([[0, 1, 2]] * 3, torch.int64))
    expected = ints([[0.5, 0, 0.5], [0.5, 0, 0.5], [nan] * 3], torch.float32).log()
    torch.testing.assert_close(values, expected, equal_nan=True)
    assert ranks.tolist() == [2, 2, 3]


@pytest.mark.parametrize("name", ["temperature", "top_k", "top_p", "min_p", "seeds", "positions"])
def test_a_wrong_argument_is_named(name):
    given = arguments([GREEDY] * 2)
    with pytest.raises(ValueError, match=rf"^{name} must have shape \[2\]"):
        ops.sample(randn(2, 9), **{**given, name: given[name][:1]})
