"""A real model through `vllm serve` and the openai client, with no engine flag but its dtype."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import vllm_plugin
from tests.e2e.hub import commit_of
from tests.e2e.server import serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Count from one to ten.", "Who wrote Hamlet?"]
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]
NEW_TOKENS = 8

pytestmark = [pytest.mark.interpreter, pytest.mark.xdist_group("smollm")]


@pytest.fixture(scope="module")
def server():
    model = MODEL, "--revision", commit_of(MODEL)
    with serve(*model, "--dtype", "float32", VLLM_WORKER_MULTIPROC_METHOD=None) as server:
        yield server


@pytest.fixture(scope="module")
def expected():
    commit = commit_of(MODEL)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, revision=commit)
    model = AutoModelForCausalLM.from_pretrained(MODEL, revision=commit, dtype=torch.float32)
    answers = []
    for chat in CHATS:
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
        answer = tokens[0, prompt["input_ids"].shape[1] :]
        answers.append(tokenizer.decode(answer, skip_special_tokens=True))
    return answers


def ask(server, chat, stream=False, **settings):
    settings = {"temperature": 0, "max_tokens": NEW_TOKENS, **settings}
    reply = server.client.chat.completions.create(
        model="model", messages=chat, stream=stream, **settings
    )
    if stream:
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
    return reply.choices[0].message.content


@pytest.mark.parametrize("stream", [False, True])
def test_concurrent_greedy_answers_equal_transformers(server, expected, stream):
    with ThreadPoolExecutor(len(CHATS)) as pool:
        assert list(pool.map(lambda chat: ask(server, chat, stream), CHATS)) == expected
    assert "Paris" in expected[0]


def test_our_kernels_ran_and_none_of_vllms_compiled_modules_is_loaded(server):
    before = server.call("report")["launches"]
    ask(server, CHATS[0], max_tokens=1)
    report = server.call("report")
    step = Counter(report["launches"]) - Counter(before)
    assert step == {  # 30 layers
        "norm_kernel": 61,
        "rotary_kernel": 30,
        "divide_work_kernel": 1,
        "attention_kernel": 30,
        "activation_kernel": 30,
        "gather_tables_kernel": 1,
        "scan_kernel": 1,
        "choose_kernel": 1,
        "end_decode_kernel": 1,
    }
    assert (report["runner"], report["fused"]) == ("TritonModelRunner", True)
    assert report["async_scheduling"]
    assert report["compiled_modules"] == []
    assert not report["flashinfer"]


def test_sampling_follows_its_seed_and_its_limits(server, expected):
    settings = {"temperature": 1.5, "top_p": 0.9, "seed": 7, "max_tokens": 2}
    assert ask(server, CHATS[2], **settings) == ask(server, CHATS[2], **settings)
    only_the_best = ask(server, CHATS[2], **settings, extra_body={"top_k": 1})
    assert only_the_best
    assert expected[2].startswith(only_the_best)


def test_a_request_that_is_too_long_is_turned_away(server):
    with pytest.raises(openai.BadRequestError, match="8192"):
        ask(server, [{"role": "user", "content": "word " * 9000}])


def test_one_line_names_the_version_target_and_device(server):
    line = f"vllm-triton-platform {vllm_plugin.__version__}: target interpreter, CPU"
    assert server.log.count(line) == 1
