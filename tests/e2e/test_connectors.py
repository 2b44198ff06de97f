"""Servers that pass KV blocks through NIXL on the loopback give one server's tokens."""

import contextlib
import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import openai
import pytest
import requests
import torch

from tests.e2e.drafters import VOCABULARY, build_eagle3
from tests.e2e.fleet import needs_vllm_0_36
from tests.e2e.seeded import TINY, assert_equal_in_fp32, build_model, random_prompts
from tests.e2e.server import free_port, serve
from tests.e2e.test_families import build_family
from tests.e2e.test_hybrid import QWEN3_5
from tests.support import ON_GPU

needs_nixl = pytest.mark.skipif(find_spec("nixl") is None, reason="needs the nixl extra")
pytestmark = [pytest.mark.slow, needs_vllm_0_36, needs_nixl]
ENGINE = [
    "--skip-tokenizer-init", "--dtype", "float32", "--max-num-batched-tokens", 128,
    "--max-num-seqs", 4, "--max-model-len", 256, "--block-size", 16,
]  # fmt: skip
PROMPTS = random_prompts([70, 21, 45], TINY["vocab_size"])
LOOPBACK = {"UCX_NET_DEVICES": "lo", "UCX_TLS": "tcp,cuda_copy" if ON_GPU else "tcp"}


def serve_with_nixl(model, role, *arguments, **variables):
    transfer = "--kv-transfer-config.kv_connector", "NixlConnector"
    transfer += "--kv-transfer-config.kv_role", role
    variables |= {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", **LOOPBACK}
    variables |= {"VLLM_NIXL_SIDE_CHANNEL_PORT": free_port()}
    return serve(model, *ENGINE, *transfer, *arguments, **variables)


def request(server, prompt, new_tokens, **extras):
    extras |= {"ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
    return server.client.completions.create(
        model="model", prompt=prompt, max_tokens=new_tokens, temperature=0, logprobs=0,
        extra_body=extras, timeout=300,
    )  # fmt: skip


def prefill(server, prompt):
    """Returns what tells a decode server where the blocks are, as a router would pass it on."""
    asked = {"do_remote_decode": True, "do_remote_prefill": False}
    return request(server, prompt, 1, kv_transfer_params=asked).kv_transfer_params


def decode(server, prompt, **extras):
    (choice,) = request(server, prompt, 6, **extras).choices
    return prompt + choice.token_ids, torch.tensor(choice.logprobs.token_logprobs)


def total(server, metric):
    text = requests.get(f"{server.url}/metrics").text
    return sum(map(float, re.findall(rf"^vllm:{metric}.* (\S+)$", text, re.M)))


def fast_steps(server):
    return total(server, 'plugin_steps_total{.*path="fast"')


@pytest.mark.parametrize(
    ("model_type", "decode_flags"),
    [
        ("qwen3", []),
        pytest.param("qwen3", ["-tp", 2], marks=pytest.mark.interpreter, id="to two ranks"),
        pytest.param("gemma2", [], id="windows"),
        pytest.param("deepseek_v3", [], id="MLA"),
        pytest.param("qwen3_5_text", [], id="delta net"),
    ],
)
def test_split_prefill_and_decode(tmp_path, model_type, decode_flags):
    if model_type == "qwen3_5_text":
        model = build_model(tmp_path, model_type, **QWEN3_5)
        variables = {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}
    else:
        model, variables = build_family(tmp_path, model_type), {}
    with (
        serve_with_nixl(model, "kv_producer", **variables) as first,
        serve_with_nixl(model, "kv_consumer", *decode_flags, **variables) as second,
    ):

        def split(prompt):
            return decode(second, prompt, kv_transfer_params=prefill(first, prompt))

        with ThreadPoolExecutor(len(PROMPTS)) as pool:
            completions = list(pool.map(split, PROMPTS))
        transferred = second.metric("external_prefix_cache_hits_total")
        assert transferred >= sum(len(prompt) - 1 for prompt in PROMPTS)
        assert total(second, "nixl_num_failed_transfers_total") == 0
        assert fast_steps(second) > 0
        alone = decode(first, PROMPTS[0])
    assert completions[0][0] == alone[0]
    assert_equal_in_fp32(model, completions)


def test_both_sides_with_a_drafter(tmp_path):
    model, speculation = build_eagle3(tmp_path)
    flags = "--speculative-config", json.dumps(speculation | {"num_speculative_tokens": 2})
    (prompt,) = random_prompts([40], VOCABULARY)
    with (
        serve_with_nixl(model, "kv_producer", *flags) as first,
        serve_with_nixl(model, "kv_consumer", *flags) as second,
    ):
        completion = decode(second, prompt, kv_transfer_params=prefill(first, prompt))
        assert second.metric("external_prefix_cache_hits_total") >= len(prompt) - 1
        assert fast_steps(second) > 0
        assert completion[0] == decode(first, prompt)[0]
    assert_equal_in_fp32(model, [completion])


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_a_killed_prefill_server_never_gives_wrong_text(tmp_path, policy):
    model = build_family(tmp_path, "qwen3")
    flags = "--kv-transfer-config.kv_load_failure_policy", policy
    with (
        serve_with_nixl(model, "kv_producer") as first,
        serve_with_nixl(model, "kv_consumer", *flags) as second,
        ThreadPoolExecutor(1) as pool,
    ):
        known, during, after = PROMPTS
        decode(second, known, kv_transfer_params=prefill(first, known))  # They shake hands.
        places = prefill(first, during), prefill(first, after)
        os.killpg(first.process.pid, signal.SIGSTOP)  # Over TCP, a read needs both sides.
        reading = pool.submit(decode, second, during, kv_transfer_params=places[0])
        with pytest.raises(TimeoutError):
            reading.result(5)
        os.killpg(first.process.pid, signal.SIGKILL)
        late = pool.submit(decode, second, after, kv_transfer_params=places[1])
        for answer in reading, late:
            with contextlib.ExitStack() as stack:
                if policy == "fail":
                    stack.enter_context(pytest.raises(openai.InternalServerError))
                assert_equal_in_fp32(model, [answer.result()])
        assert_equal_in_fp32(model, [decode(second, during)])  # Nothing wrong stays cached.
