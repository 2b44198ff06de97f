"""The fast step against vLLM's own path, under arrivals, aborts, preemptions and prefix hits."""

import json
import string

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.e2e.seeded import TINY, build_model
from tests.support import run_python
from vllm_plugin.ops import reference

pytestmark = pytest.mark.xdist_group("schedule")


def add_tokenizer(folder):
    """A grammar needs one."""
    pairs = [a + b for a in string.ascii_uppercase for b in string.ascii_uppercase]
    words = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *pairs]
    vocabulary = {word: index for index, word in enumerate(words[: TINY["vocab_size"]])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)


def play(folder, dtype):
    build_model(folder, "qwen3", **TINY)
    add_tokenizer(folder)
    arguments = "-m", "tests.e2e.random_schedule", folder, dtype, folder / "played.json"
    run_python(*arguments, VLLM_ENABLE_V1_MULTIPROCESSING=0)
    return json.loads((folder / "played.json").read_text())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def played(model):
    return play(model, "float32")


def scores(request, steps=None):
    return torch.tensor([value for at in request["scores"][:steps] for value in at.values()])


def test_the_schedule_has_all_that_it_should(played):
    requests = played["host"].values()
    assert min(played["fast_steps"], played["other_steps"]) > 30
    assert played["preemptions"] > 0
    assert any(request.get("cached") for request in requests)
    assert any(request["tokens"] and not request["finished"] for request in requests)


def test_both_paths_give_the_same_tokens(played):
    for name, host in played["host"].items():
        fast = played["fast"][name]
        assert fast["tokens"] == host["tokens"]
        assert [list(at) for at in fast["scores"]] == [list(at) for at in host["scores"]]
        torch.testing.assert_close(scores(fast), scores(host), rtol=0, atol=2e-5)


def test_they_are_the_tokens_that_transformers_logits_give_for_the_seed(model, played):
    transformers = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    defaults = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    checked = 0
    for name, request in played["fast"].items():
        settings, prompt, tokens = request["settings"], request["prompt"], request["tokens"]
        if not tokens or settings.keys() - {*defaults, "logprobs", "max_tokens"}:
            continue
        with torch.inference_mode():
            logits = transformers(torch.tensor([prompt + tokens[:-1]])).logits[0, -len(tokens) :]
        given = {k: torch.full((len(tokens),), settings.get(k, v)) for k, v in defaults.items()}
        positions = torch.arange(len(tokens)) + len(prompt) - 1
        seeds = torch.full_like(positions, int(name))
        assert (
            reference.sample(logits, **given, seeds=seeds, positions=positions).tolist() == tokens
        )
        for row, at in zip(logits.log_softmax(1), request["scores"], strict=False):
            assert at == pytest.approx({token: row[int(token)].item() for token in at}, abs=2e-4)
            assert set(row.topk(settings["logprobs"]).indices.tolist()) <= set(map(int, at))
        checked += len(tokens)
    assert checked > 200


def test_vllms_processors_and_grammars_still_apply(played):
    def having(setting):
        (request,) = (r for r in played["fast"].values() if setting in r["settings"])
        assert request["tokens"]
        return request

    allowed = having("allowed_token_ids")["tokens"]
    assert set(allowed) <= set(range(5, 11))
    assert len(set(allowed)) >= 4
    assert not set(having("logit_bias")["tokens"]) & set(range(3, 160))
    unrepeated = having("repetition_penalty")
    assert len(set(unrepeated["tokens"]) - set(unrepeated["prompt"])) == len(unrepeated["tokens"])
    assert all({"11", "12"} <= at.keys() for at in having("logprob_token_ids")["scores"])
    assert having("choice")["text"] in ("abba", "baab")


@pytest.mark.slow
def test_in_bf16_their_log_probabilities_agree_to_rounding(tmp_path):
    played, compared = play(tmp_path, "bfloat16"), 0
    for name, host in played["host"].items():
        fast = played["fast"][name]
        alike = [list(a) == list(b) for a, b in zip(fast["scores"], host["scores"], strict=False)]
        steps = [*alike, False].index(False)  # After another token, all that follows differs.
        # The logits are below 8, where bf16 has steps of 1/32.
        torch.testing.assert_close(scores(fast, steps), scores(host, steps), rtol=0, atol=1 / 32)
        compared += steps
    assert compared > sum(len(request["scores"]) for request in played["host"].values()) / 2 > 20
