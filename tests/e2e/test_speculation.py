"""In fp32, greedy output with drafts is the model's own."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.e2e.drafters import VOCABULARY, build_deepseek, build_eagle3, build_ngram
from tests.e2e.seeded import assert_equal_in_fp32, complete, random_prompts
from tests.e2e.server import serve
from tests.e2e.test_families import ENGINE
from tests.e2e.test_parallel import needs
from tests.support import ON_GPU

pytestmark = pytest.mark.slow

PROMPTS = random_prompts([70, 9, 30, *(range(2, 40) if ON_GPU else ())], VOCABULARY)


def drafting(method, **settings):
    speculation = {"method": method, "num_speculative_tokens": 2, **settings}
    return "--speculative-config", json.dumps(speculation)


def tokens_alone(server, prompts, **settings):
    choices = server.client.completions.create(
        model="model", prompt=prompts, max_tokens=16, **{"temperature": 0} | settings,
        extra_body={"ignore_eos": True, "return_token_ids": True},
    ).choices  # fmt: skip
    return [prompt + choice.token_ids for prompt, choice in zip(prompts, choices, strict=True)]


def assert_greedy(model, completions):
    assert_equal_in_fp32(model, completions)
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for tokens, _ in completions:
        best = reference(torch.tensor([tokens[:-1]])).logits[0, -16:].argmax(1)
        assert best.tolist() == tokens[-16:]


def check(model, /, *arguments, served=None, **speculation):
    arguments += drafting(**speculation)
    with serve(served or model, "--dtype", "float32", *ENGINE, *arguments) as server:
        completions = complete(server, PROMPTS, 16, echo=False)
        assert_greedy(model, completions)
        accepted = server.metric("spec_decode_num_accepted_tokens_total")
        assert 0 < accepted < server.metric("spec_decode_num_draft_tokens_total")
        assert tokens_alone(server, PROMPTS[1:]) == [tokens for tokens, _ in completions[1:]]
        report = server.call("report", worker=-1)
        if ON_GPU:
            server.call("forbid_waiting")
            complete(server, PROMPTS[:6], 16, echo=False)
            tokens_alone(server, PROMPTS[:6])
    assert (report["fused"], report["async_scheduling"]) == (True, True)
    assert report["compiles"] == {}
    assert "whole step" in report["graphs"] or "-pp" in arguments


def test_ngram(tmp_path):
    model, drafter = build_ngram(tmp_path)
    check(model, **drafter)


def test_eagle3(tmp_path):
    model, drafter = build_eagle3(tmp_path)
    check(model, **drafter)


@pytest.mark.gpu
def test_one_graph_of_all_draft_steps_drafts_what_eager_steps_do(tmp_path):
    """A stale plan would change no answer, and only make the later drafts useless."""
    model, drafter = build_eagle3(tmp_path)
    arguments = "--dtype", "float32", *ENGINE, *drafting(**drafter, num_speculative_tokens=3)

    def drafts(*flags):
        with serve(model, *arguments, *flags) as server:
            server.call("watch_drafts")
            for prompt in PROMPTS[:12]:
                tokens_alone(server, [prompt])
            assert "cannot update draft decode metadata" not in server.log
            return server.call("drafts")

    with ThreadPoolExecutor(2) as pool:
        replayed, eager = pool.submit(drafts), pool.submit(drafts, "--enforce-eager")
    assert len({tuple(row) for row in eager.result()}) > 3
    assert replayed.result() == eager.result()


@pytest.mark.parametrize("stages", ["7", pytest.param("3,4", marks=needs(2))])
def test_eagle3_reads_the_states_that_it_was_trained_on(tmp_path, stages):
    """Wrong ones would change no answer, and only make the drafts useless."""
    model, drafter = build_eagle3(tmp_path)
    (prompt,) = random_prompts([30], VOCABULARY)
    arguments = "--dtype", "float32", *ENGINE, *drafting(**drafter), "-pp", len(stages.split(","))
    with serve(model, *arguments, VLLM_PP_LAYER_PARTITION=stages) as server:
        server.call("watch_drafter")
        complete(server, [prompt], 2, echo=False)
        given = torch.tensor(server.call("drafters_states", worker=-1)[:30])
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    states = reference(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    torch.testing.assert_close(given, torch.cat(states[2:5], 2)[0], rtol=0, atol=2e-4)


def test_deepseeks_own_drafter(tmp_path):
    model, drafter = build_deepseek(tmp_path)
    check(model, **drafter)
