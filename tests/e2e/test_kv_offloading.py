"""A prefix that left the device comes back from host memory, and gives Transformers' answers."""

import pytest
import torch
from vllm import SamplingParams

from tests.e2e.drafters import VOCABULARY, build_eagle3
from tests.e2e.fleet import capture_graphs, needs_vllm_0_36
from tests.e2e.forked import engine, runner
from tests.e2e.random_schedule import counters
from tests.e2e.seeded import TINY, assert_equal_in_fp32, build_model, random_prompts
from tests.e2e.test_families import build_family
from tests.e2e.test_hybrid import QWEN3_5

pytestmark = needs_vllm_0_36
slow = pytest.mark.slow
OFFLOADING = {
    "kv_offloading_size": 1 / 64, "enable_prefix_caching": True, "disable_log_stats": False,
    "max_model_len": 256, "max_num_batched_tokens": 128, "block_size": 16,
}  # fmt: skip


def generate(llm, prompts, new_tokens=4):
    """The completions, how many tokens of each were cached, and how the engine's counters rose."""
    params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=0)
    before, completions = counters(llm), []
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
    for prompt, result in zip(prompts, results, strict=True):
        (output,) = result.outputs
        steps = zip(output.token_ids, output.logprobs, strict=True)
        values = torch.tensor([at[token].logprob for token, at in steps])
        completions.append(([*prompt, *output.token_ids], values))
    return completions, [result.num_cached_tokens for result in results], counters(llm) - before


def evict(llm):
    """Empty the device's prefix cache, and spoil its blocks."""
    generate(llm, [[3]], 2)  # The last saves start in a later step.
    torch.accelerator.synchronize()
    assert llm.reset_prefix_cache(reset_connector=False)
    for cache in runner(llm).kv_caches:
        with torch.inference_mode():
            cache.fill_(77)


def assert_a_prefix_comes_back(model, call, prompt, cached):
    first, none, _ = call(generate, [prompt])
    call(evict)
    again, hits, counts = call(generate, [prompt])
    assert (none, hits) == ([0], [cached])
    assert counts["external_prefix_cache_hits"] == cached
    assert again[0][0] == first[0][0]
    assert_equal_in_fp32(model, first + again)
    return counts


@pytest.mark.parametrize(
    ("model_type", "length", "cached"),
    [
        ("qwen3", 37, 32),
        pytest.param("gemma2", 70, 64, marks=slow, id="windows"),
        pytest.param("deepseek_v3", 37, 32, marks=slow, id="MLA"),
        pytest.param("qwen3_5_text", 110, 96, marks=slow, id="delta net"),
    ],
)
def test_an_evicted_prefix_comes_back(tmp_path, model_type, length, cached):
    is_hybrid = model_type == "qwen3_5_text"
    build, settings = (build_model, QWEN3_5) if is_hybrid else (build_family, {})
    model = build(tmp_path, model_type, **settings)
    (prompt,) = random_prompts([length], TINY["vocab_size"])
    with engine(model, **OFFLOADING) as call:
        call(capture_graphs)
        counts = assert_a_prefix_comes_back(model, call, prompt, cached)
    assert counts["fast"] == 4


@slow
def test_blocks_that_fast_steps_filled_come_back_after_others_took_their_place(tmp_path):
    model = build_family(tmp_path, "qwen3")
    transfer = {"kv_connector_extra_config": {"offload_prompt_only": False}}
    prompt, *others = random_prompts([13, 60, 60], TINY["vocab_size"])
    settings = OFFLOADING | {"num_gpu_blocks_override": 6, "max_model_len": 80}
    with engine(model, kv_transfer_config=transfer, **settings) as call:
        call(capture_graphs)
        [(tokens, _)], _, counts = call(generate, [prompt], 24)
        assert counts["fast"] == 24
        crowding, _, _ = call(generate, others, 8)
        again, hits, counts = call(generate, [tokens])
    assert hits == [32] == [counts["external_prefix_cache_hits"]]
    assert_equal_in_fp32(model, crowding + again)


@slow
def test_with_a_drafter(tmp_path):
    model, speculation = build_eagle3(tmp_path)
    speculation |= {"num_speculative_tokens": 2}
    with engine(model, speculative_config=speculation, **OFFLOADING) as call:
        call(capture_graphs)
        counts = assert_a_prefix_comes_back(model, call, *random_prompts([55], VOCABULARY), 48)
    assert counts["fast"] > 0


def sleep_and_wake(llm):
    generate(llm, [[3]], 2)
    llm.sleep(1, reset_connector=False)
    llm.wake_up()


@slow
def test_the_host_keeps_its_blocks_through_a_sleep(tmp_path):
    model, prompts = build_family(tmp_path, "qwen3"), random_prompts([37], TINY["vocab_size"])
    with engine(model, enable_sleep_mode=True, **OFFLOADING) as call:
        call(generate, prompts)
        call(sleep_and_wake)
        again, hits, _ = call(generate, prompts)
    assert hits == [32]
    assert_equal_in_fp32(model, again)


@slow
@pytest.mark.interpreter
def test_on_two_ranks(tmp_path):
    model = build_family(tmp_path, "qwen3")
    prompt, other = random_prompts([37, 70], TINY["vocab_size"])
    settings = OFFLOADING | {"num_gpu_blocks_override": 6, "max_model_len": 80}
    variables = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    with engine(model, variables, tensor_parallel_size=2, **settings) as call:
        call(generate, [prompt])
        call(generate, [other])  # It overwrites every block.
        again, hits, counts = call(generate, [prompt])
    assert hits == [32] == [counts["external_prefix_cache_hits"]]
    assert_equal_in_fp32(model, again)
