"""The fast step against vLLM's own path, under arrivals, aborts, pacing and preemptions."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.e2e import forked, variants
from tests.e2e.expected_tokens import assert_seeded_tokens
from tests.e2e.random_schedule import (
    ENGINE,
    add_tokenizer,
    compile_vllms_kernels,
    make_schedule,
    play,
    play_and_count_cuts,
    spell,
)
from tests.e2e.seeded import TINY, build_model

pytestmark = pytest.mark.xdist_group("schedule")

PACED = {"additional_config": {"pacing": {"step_tokens": 12}}}


def play_both(folder, dtype):
    add_tokenizer(build_model(folder, "qwen3", **TINY), TINY["vocab_size"])
    schedule = make_schedule(TINY["vocab_size"])
    with forked.engine(folder, dtype=dtype, **ENGINE | PACED) as call:
        (fast, counts), (host, _) = call(play_and_count_cuts, schedule), call(play, schedule, False)
        compiled, late = call(compile_vllms_kernels, folder), call(variants.compiled)
    return {"fast": fast, "host": host, "counts": counts, "compiled": compiled, "late": late}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def played(model):
    return play_both(model, "float32")


def scores(request, steps=None):
    return torch.tensor([value for at in request["scores"][:steps] for value in at.values()])


def possible_tokens(request):
    """Those that a grammar rules out all tie, and a GPU's top-k takes any of them."""
    return [[token for token in at if at[token] > -torch.inf] for at in request["scores"]]


def test_the_schedule_has_all_that_it_should(played):
    requests, counts = played["host"].values(), played["counts"]
    assert counts["fast"] - counts["mixed"] > 50
    assert counts["mixed"] > 10
    assert counts["cut"] > 5
    assert counts["num_preemptions"] > 0
    assert any(request.get("cached") for request in requests)
    assert any(request["tokens"] and not request["finished"] for request in requests)


def test_no_step_leaves_the_fast_step(played):
    assert not [name for name in played["counts"] if " " in name]


@pytest.mark.interpreter
def test_vllms_kernels_compile_for_the_tensors_that_they_are_given(played):
    assert "_thinking_budget_kernel" in played["compiled"]


@pytest.mark.gpu
def test_nothing_compiles_after_start_up(played):
    assert not played["late"], "\n".join(played["late"])


def test_both_paths_give_the_same_tokens(played):
    for name, host in played["host"].items():
        fast = played["fast"][name]
        assert fast["tokens"] == host["tokens"]
        assert possible_tokens(fast) == possible_tokens(host)
        torch.testing.assert_close(scores(fast), scores(host), rtol=0, atol=2e-5)


@pytest.mark.slow
def test_without_pacing_no_prompt_is_cut_and_the_answers_are_the_same(model, played):
    with forked.engine(model, **ENGINE) as call:
        requests, counts = call(play_and_count_cuts, make_schedule(TINY["vocab_size"]))
    assert counts["cut"] == 0
    finished = [name for name, request in requests.items() if request.get("finished")]
    assert len(finished) >= len(requests) - 3  # An abort comes at a step, so after other tokens.
    for name in finished:
        paced = played["fast"][name]
        assert paced["tokens"] == requests[name]["tokens"]
        torch.testing.assert_close(scores(paced), scores(requests[name]), rtol=0, atol=2e-5)


def test_they_are_the_tokens_that_transformers_logits_give_for_the_seed(model, played):
    transformers = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    assert assert_seeded_tokens(transformers, played["fast"]) > 200


def test_each_rule_shows_in_the_text(played):
    def having(*names):
        requests = played["fast"].values()
        return spell(next(r for r in requests if r["settings"].keys() >= {*names})["tokens"])

    assert set(having("frequency_penalty")) == set("abc")
    assert re.fullmatch("(ab|cca){3}b#", having("regex", "logprobs"))
    assert having("min_tokens", "logit_bias").index("#") == 7
    assert re.fullmatch("((?!ab|cca|bb)[abc]){12}", having("bad_words"))
    assert having("thinking_token_budget")[4:6] == "c>"
    assert having("min_tokens", "regex") in ("ab#", "acc#")


@pytest.mark.slow
def test_in_bf16_their_log_probabilities_agree_to_rounding(tmp_path):
    played, compared = play_both(tmp_path, "bfloat16"), 0
    for name, host in played["host"].items():
        fast = played["fast"][name]
        alike = [list(a) == list(b) for a, b in zip(fast["scores"], host["scores"], strict=False)]
        steps = [*alike, False].index(False)  # After another token, all that follows differs.
        # The logits are below 8, where bf16 has steps of 1/32.
        torch.testing.assert_close(scores(fast, steps), scores(host, steps), rtol=0, atol=1 / 32)
        compared += steps
    assert compared > sum(len(request["scores"]) for request in played["host"].values()) / 2 > 20
    assert not played["late"], "\n".join(played["late"])
