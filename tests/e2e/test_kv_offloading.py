"""A prefix that left the device comes back from host memory, and gives Transformers' answers."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file
from vllm import SamplingParams

from tests.e2e.drafters import VOCABULARY, build_eagle3
from tests.e2e.fleet import FROM_THIS_PROCESS, capture_graphs, needs_vllm_0_36, send_weights
from tests.e2e.forked import complete, engine, runner
from tests.e2e.random_schedule import counters
from tests.e2e.seeded import (
    TINY,
    assert_as_close_as_transformers_bf16,
    assert_equal_in_fp32,
    build_model,
    random_prompts,
)
from tests.e2e.test_families import build_family
from tests.e2e.test_gpu import REAL_WIDTHS
from tests.e2e.test_hybrid import QWEN3_5
from tests.e2e.test_mismatches import change
from tests.e2e.test_reload import reload_path
from vllm_plugin.worker.scratch import attention_layers, scratch_step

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
@pytest.mark.gpu
def test_real_widths_in_a_cache_of_the_default_kind(tmp_path):
    """It is extensible, and Hopper's attention reads it in the connector's layout."""
    model = build_model(tmp_path, "qwen3", torch.bfloat16, **REAL_WIDTHS["qwen3"])
    settings = OFFLOADING | {"dtype": "bfloat16", "kv_cache_memory_bytes": None}
    settings |= {"kv_offloading_size": 1, "max_model_len": 2048, "max_num_batched_tokens": 1024}
    prompts = random_prompts([1900, 300], 50_000)
    with engine(model, enable_sleep_mode=True, **settings) as call:
        first, _, _ = call(generate, prompts, 100)
        call(sleep_and_wake)
        again, hits, _ = call(generate, prompts, 100)
    assert hits == [1888, 288]
    assert_as_close_as_transformers_bf16(model, first + again)


def stop_early(llm):
    """The step after the stop token is in flight when `generate` returns."""
    [(tokens, _)] = complete(llm, [[3, 4]], 2)
    params = SamplingParams(temperature=0, max_tokens=9, stop_token_ids=tokens[-1:])
    llm.generate({"prompt_token_ids": [3, 4]}, params)


def stop_early_and_sleep(llm):
    stop_early(llm)
    llm.sleep(1)
    return llm.llm_engine.is_sleeping()


@slow
def test_it_sleeps_after_a_stop_token(tmp_path):
    with engine(build_family(tmp_path, "qwen3"), enable_sleep_mode=True, **OFFLOADING) as call:
        assert call(stop_early_and_sleep)


def as_a_server():
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="1", VLLM_WORKER_MULTIPROC_METHOD="spawn")


def update_in_a_sleep(llm, checkpoint, prompts):
    llm.sleep(2, reset_connector=False)
    llm.wake_up(["weights"])
    send_weights(llm, checkpoint)
    llm.wake_up(["kv_cache"])


def reload_and_reset_late(llm, checkpoint, prompts):
    reload_path(llm, checkpoint)
    generate(llm, prompts)  # on the device's old blocks, which it offloads again
    generate(llm, [[3]], 2)
    assert llm.reset_prefix_cache()


@slow
@pytest.mark.parametrize(
    ("update", "before"),
    [
        (update_in_a_sleep, None),
        (reload_and_reset_late, None),
        (reload_and_reset_late, as_a_server),
    ],
)
def test_blocks_from_old_weights_do_not_come_back(tmp_path, update, before):
    old, prompts = build_family(tmp_path / "old", "qwen3"), random_prompts([37], TINY["vocab_size"])
    name = "model.layers.0.self_attn.v_proj.weight"
    new = shutil.copytree(old, tmp_path / "new")
    change(new, add={name: -load_file(old / "model.safetensors")[name]})
    settings = OFFLOADING | FROM_THIS_PROCESS if update is update_in_a_sleep else OFFLOADING
    with engine(old, before=before, enable_sleep_mode=True, **settings) as call:
        call(generate, prompts)
        call(generate, [[3]], 2)
        call(update, new, prompts)
        again, hits, _ = call(generate, prompts)
    assert hits == [0]
    assert_equal_in_fp32(new, again)


def strides_of_blocks(llm):
    config, (layer, *_) = runner(llm).vllm_config, attention_layers(runner(llm).get_model())
    served = layer.kv_cache.stride()
    with scratch_step([layer], config, torch.zeros(1, device=runner(llm).device)):
        return served, layer.kv_cache.stride()


@slow
def test_kernels_are_precompiled_for_the_connectors_layout(tmp_path):
    with engine(build_family(tmp_path, "qwen3"), **OFFLOADING) as call:
        served, precompiled = call(strides_of_blocks)
    assert precompiled == served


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
