"""Sleeping with steps in flight, waking beside a full card, and releasing only the KV cache."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import requests
import torch
from vllm import SamplingParams

from tests.e2e import seeded
from tests.e2e.fleet import needs_vllm_0_36
from tests.e2e.forked import complete, engine, runner
from tests.e2e.own_memory import count_from_now_on, memory_in_use
from tests.e2e.seeded import assert_equal_in_fp32, random_prompts
from tests.e2e.server import serve
from tests.e2e.test_families import ENGINE, build_family
from tests.e2e.test_kv_offloading import OFFLOADING, stop_early
from tests.e2e.test_routed_experts import routing_in_transformers
from tests.e2e.test_sleep import sleep, wake
from tests.support import ON_GPU

pytestmark = [pytest.mark.slow, needs_vllm_0_36]

PROMPTS = random_prompts([19, 4], 320)
ROUTED = {"enable_return_routed_experts": True, "enable_prefix_caching": True}
BLOCKS, BLOCK_BYTES = 5, 64


def sleep_midway(llm, options):
    """Returns each request's tokens, the new ones' log-probabilities, and its experts."""
    params = SamplingParams(temperature=0, max_tokens=7, ignore_eos=True, logprobs=0)
    llm.enqueue([{"prompt_token_ids": prompt} for prompt in PROMPTS], params)
    for _ in range(4):
        llm.llm_engine.step()
    for _ in range(2):
        llm.sleep(1, mode="keep", **options)
        llm.wake_up()
    answers = []
    for result in llm.wait_for_completion():
        (output,) = result.outputs
        steps = zip(output.token_ids, output.logprobs, strict=True)
        values = torch.tensor([at[token].logprob for token, at in steps])
        answers.append(([*result.prompt_token_ids, *output.token_ids], values, output))
    return answers


@pytest.mark.parametrize(
    ("settings", "options"),
    [(ROUTED, {}), (OFFLOADING, {}), (OFFLOADING, {"reset_connector": False})],
    ids=["routed experts", "offloading", "offloaded blocks kept"],
)
def test_requests_that_are_kept_through_a_sleep_lose_no_token(tmp_path, settings, options):
    model = build_family(tmp_path, "qwen3_moe")
    with engine(model, enable_sleep_mode=True, **settings) as call:
        answers = call(sleep_midway, options)
    assert [len(values) for _, values, _ in answers] == [7, 7]
    assert_equal_in_fp32(model, [answer[:2] for answer in answers])
    for tokens, _, output in answers if settings is ROUTED else ():
        for layer, ids in routing_in_transformers(model, tokens[:-1]).items():
            returned = output.routed_experts[:, layer].tolist()
            assert [*map(sorted, returned)] == ids.sort().values.tolist()


def stop_early_and_reset(llm):
    stop_early(llm)
    return llm.reset_prefix_cache()


def test_routed_experts_after_a_stop_token_and_a_reset(tmp_path):
    model = build_family(tmp_path, "qwen3_moe")
    with engine(model, **ROUTED) as call:
        assert call(stop_early_and_reset)
        assert_equal_in_fp32(model, call(complete, PROMPTS[1:]))


def test_a_server_with_routed_experts_can_reset_its_running_requests(tmp_path):
    model = build_family(tmp_path, "qwen3_moe")
    flags = "--dtype", "float32", *ENGINE, "--enable-return-routed-experts"
    with serve(model, *flags) as server, ThreadPoolExecutor(1) as pool:
        answer = pool.submit(seeded.complete, server, PROMPTS[1:], 20, False)
        while not answer.done():
            reset = requests.post(f"{server.url}/reset_prefix_cache?reset_running_requests=true")
            assert reset.json()["success"]
            tokens = server.metric("generation_tokens_total")
            while not answer.done() and server.metric("generation_tokens_total") < tokens + 6:
                time.sleep(0.05)
        assert server.metric("num_preemptions_total") > 0 or ON_GPU
    assert_equal_in_fp32(model, answer.result())


def pose_an_extensible_cache(llm, *commits):
    """vLLM's own, on mock pages. Each of `commits` is what asking for memory raises, or None."""
    from vllm.v1.worker.extensible_kv_cache import ExtensibleKVCache

    cache = runner(llm).extensible_kv_cache = object.__new__(ExtensibleKVCache)
    cache.buffer = mock.Mock(physical_bytes=0)
    cache.buffer.resize_segments_.side_effect = commits
    cache.capacity_blocks = cache.num_committed_blocks = BLOCKS
    cache.segment_strides = [BLOCK_BYTES]
    cache.torch_memory_limit = cache._released_torch_memory_limit = None


def calls_for_pages(llm):
    return [(name, *args) for name, args, _ in runner(llm).extensible_kv_cache.buffer.mock_calls]


def release_the_cache(llm):
    llm.sleep(0)
    llm.release_kv_cache_memory()


RELEASE, COMMIT = ("release_physical",), ("resize_segments_", [BLOCKS * BLOCK_BYTES])


def test_the_cache_can_be_released_without_sleep_mode(tmp_path):
    model = build_family(tmp_path, "qwen3")
    with engine(model) as call:
        call(complete, PROMPTS[1:])
        call(pose_an_extensible_cache, None)
        call(release_the_cache)
        call(wake)
        assert call(calls_for_pages) == [RELEASE, COMMIT]
        assert_equal_in_fp32(model, call(complete, PROMPTS[1:]))


@pytest.mark.gpu
def test_a_real_default_cache_is_released_and_comes_back(tmp_path):
    model, memory = build_family(tmp_path, "qwen3"), {"kv_cache_memory_bytes": None}
    with engine(model, before=count_from_now_on, gpu_memory_utilization=0.1, **memory) as call:
        held = call(memory_in_use)
        call(release_the_cache)
        assert call(memory_in_use) < 0.5 * held
        call(wake)
        assert_equal_in_fp32(model, call(complete, PROMPTS))


def test_a_wake_that_found_no_memory_for_the_cache_can_be_tried_again(tmp_path):
    with engine(build_family(tmp_path, "qwen3"), enable_sleep_mode=True) as call:
        call(pose_an_extensible_cache, RuntimeError("out of memory"), None)
        call(sleep, 2)
        with pytest.raises(RuntimeError, match="out of memory"):
            call(wake)
        call(wake)
        assert call(calls_for_pages) == [RELEASE, COMMIT, COMMIT]
        with pytest.raises(RuntimeError, match="level 2 discarded"):
            call(complete, PROMPTS)
