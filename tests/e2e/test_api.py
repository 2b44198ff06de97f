"""Features of the API that reach the worker, and flags that change what it does in a step."""

import base64
import collections
import gzip
import io
import json

import pytest
import requests
import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM

from tests.e2e.random_schedule import add_tokenizer
from tests.e2e.seeded import TINY, assert_equal_in_fp32, build_model, complete, random_prompts
from tests.e2e.server import serve

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("api")]

ENGINE = ["--dtype", "float32", "--max-num-seqs", 4, "--max-num-batched-tokens", 64]
TOKEN_IDS = {"ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
(PROMPT,) = random_prompts([20], TINY["vocab_size"])
CHAT = {"model": "model", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 100}
CITIES = ["Oslo", "Rome"]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": CITIES}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = build_model(tmp_path_factory.mktemp("api"), "qwen3", **TINY)
    add_tokenizer(folder, TINY["vocab_size"])
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    return folder


@pytest.fixture(scope="module")
def server(model):
    profiler = {"profiler": "torch", "torch_profiler_dir": str(model / "traces")}
    profiler |= {"ignore_frontend": True, "torch_profiler_with_stack": False}
    grammars = {"backend": "xgrammar", "disable_any_whitespace": True}
    arguments = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    arguments += ["--structured-outputs-config", json.dumps(grammars)]
    arguments += ["--profiler-config", json.dumps(profiler), "--enable-logging-iteration-details"]
    with serve(model, *ENGINE, *arguments, "--enable-mfu-metrics") as server:
        yield server


def test_structured_output(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    (choice,) = server.client.chat.completions.create(**CHAT, response_format=wanted).choices
    assert json.loads(choice.message.content) in [{"city": city} for city in CITIES]


def test_a_tool_call(server):
    tool = {"type": "function", "function": {"name": "go", "parameters": SCHEMA, "strict": True}}
    named = {"type": "function", "function": {"name": "go"}}
    reply = server.client.chat.completions.create(**CHAT, tools=[tool], tool_choice=named)
    (call,) = reply.choices[0].message.tool_calls
    assert call.function.name == "go"
    assert json.loads(call.function.arguments) in [{"city": city} for city in CITIES]


def test_several_answers_to_one_prompt(server, model):
    settings = {"n": 3, "max_tokens": 4, "seed": 1, "logprobs": 0, "extra_body": TOKEN_IDS}
    choices = server.client.completions.create(model="model", prompt=PROMPT, **settings).choices
    assert len({tuple(choice.token_ids) for choice in choices}) == 3
    scored = [(PROMPT + c.token_ids, torch.tensor(c.logprobs.token_logprobs)) for c in choices]
    assert_equal_in_fp32(model, scored)


def test_prompt_log_probabilities(server, model):
    completions = complete(server, random_prompts([90], TINY["vocab_size"]), 2)
    assert len(completions[0][1]) == 89 + 2
    assert_equal_in_fp32(model, completions)


def test_the_profiler_and_the_log_see_fast_steps(server, model):
    before = server.call("report")["graphs"].get("whole step", 0)
    requests.post(f"{server.url}/start_profile").raise_for_status()
    complete(server, [[5, 6]], 3, echo=False)
    requests.post(f"{server.url}/stop_profile").raise_for_status()
    assert server.call("report")["graphs"]["whole step"] > before
    (trace,) = (model / "traces").glob("*.json.gz")
    assert b"_generation_1(1)" in gzip.decompress(trace.read_bytes())
    assert "1 generation requests" in server.log


def steps_by_path(server):
    families = text_string_to_metric_families(requests.get(f"{server.url}/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return collections.Counter(
        {
            (sample.labels["path"], sample.labels["reason"]): sample.value
            for sample in samples
            if sample.name == "vllm:plugin_steps_total"
        }
    )


def test_the_metrics_count_each_step_by_its_path(server):
    before = steps_by_path(server)
    complete(server, [[5, 6]], 4, echo=False, presence_penalty=1.0)
    assert steps_by_path(server) - before == {("fast", ""): 4}


def test_flags_that_keep_vllms_sampler_and_inputs(model):
    flags = ["--logprobs-mode", "processed_logprobs", "--return-sampling-mask"]
    flags += ["--use-fp64-gumbel", "--enable-trace-replay", "--enable-prompt-embeds"]
    flags += ["--watermark-config", '{"key": 1}', "--cudagraph-metrics"]
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    reference.requires_grad_(False)
    torch.save(reference.get_input_embeddings()(torch.tensor(PROMPT)), embedded := io.BytesIO())
    extras = {
        **TOKEN_IDS,
        "top_k": 3,
        "prompt_embeds": base64.b64encode(embedded.getvalue()).decode(),
    }
    with serve(model, *ENGINE, *flags) as server:
        (choice,) = server.client.completions.create(
            model="model", prompt=None, max_tokens=4, temperature=0.5, logprobs=0, extra_body=extras
        ).choices
        assert server.call("report")["compiled_modules"] == []

    logits = reference(torch.tensor([PROMPT + choice.token_ids[:-1]])).logits[0, -4:] / 0.5
    logits[logits < logits.topk(3).values[:, -1:]] = -torch.inf
    expected = logits.log_softmax(-1)[range(4), choice.token_ids]
    served = torch.tensor(choice.logprobs.token_logprobs)
    torch.testing.assert_close(served, expected, rtol=0, atol=2e-4)
