"""bf16 with graphs on, while any wait for the device is an error."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from tests.e2e.catalogue import FAMILIES
from tests.e2e.seeded import (
    TINY,
    assert_as_close_as_transformers_bf16,
    assert_equal_in_fp32,
    build_model,
    complete,
    random_prompts,
)
from tests.e2e.server import serve

pytestmark = pytest.mark.gpu

REAL_WIDTHS = {name: entry.real_widths for name, entry in FAMILIES.items() if entry.real_widths}
ENGINE = ["--dtype", "bfloat16", "--max-num-seqs", 32, "--max-num-batched-tokens", 1024]
# Larger steps are launched from Python, where the probe sees their kernels.
ENGINE += ["--compilation-config", '{"max_prefill_cudagraph_capture_tokens": 768}']


def check_served_answers(model, *arguments):
    with serve(model, *ENGINE, *arguments) as server:
        server.call("forbid_waiting")
        prefills = complete(server, random_prompts([1900, 1100, 300, 33], 50_000), 2)
        prefills += complete(server, random_prompts([21], 50_000), 2)  # alone, it fits a graph
        decodes = []
        for size in 1, 3, 8, 16, 32:
            lengths = [1500, *range(5, 5 + 17 * (size - 1), 17)]
            decodes += complete(server, random_prompts(lengths, 50_000, size), 40, echo=False)
        prompts = random_prompts([700, 9, 40], 50_000)
        decodes += complete(server, prompts, 40, echo=False, logit_bias={"0": -100})  # no effect
        server.call("take_vllms_path")
        decodes += complete(server, random_prompts([900, 11, 50], 50_000, 2), 40, echo=False)
        report = server.call("report")

        server.call("plant_a_wait")
        with pytest.raises(openai.APIError):
            complete(server, [[5, 6, 7]], 2)
        assert "called a synchronizing CUDA operation" in server.log

    assert_as_close_as_transformers_bf16(model, prefills)
    assert_as_close_as_transformers_bf16(model, decodes)
    assert report["graphs"].keys() == {"whole step", "full", "piecewise"}
    assert report["whole_step_sizes"][-1] == 32
    assert {"attention_kernel", "hopper_attention_kernel"} & report["launches"].keys()
    assert "merge_kernel" in report["launches"]
    assert report["compiles"] == {}
    assert report["compiled_modules"] == []
    assert not report["flashinfer"]
    return report


@pytest.mark.parametrize("model_type", REAL_WIDTHS)
def test_seeded_models_of_real_widths(tmp_path, model_type):
    model = build_model(tmp_path, model_type, torch.bfloat16, **REAL_WIDTHS[model_type])
    report = check_served_answers(model, "--skip-tokenizer-init")
    assert report["fused"]
    assert report["prompt_graphs"] == "MixedGraphs"
    on_hopper = torch.cuda.get_device_capability() == (9, 0)
    assert ("hopper_attention_kernel" in report["launches"]) == on_hopper


def test_pythias_real_weights():
    check_served_answers("EleutherAI/pythia-14m")


def test_two_servers_start_at_once_on_one_empty_kernel_cache(tmp_path):
    model = build_model(tmp_path / "model", "qwen3", **TINY)
    engine = ["--dtype", "float32", "--skip-tokenizer-init", "--max-num-seqs", 4]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        starting = [serve(model, *engine, TRITON_CACHE_DIR=tmp_path / "cache") for _ in range(2)]
        for server in list(pool.map(stack.enter_context, starting)):
            assert_equal_in_fp32(model, complete(server, random_prompts([50], 320), 5))


def test_graph_memory_is_reserved_before_a_fixed_cache_is_sized(tmp_path):
    """It measures free memory, so nothing else may use the card meanwhile."""
    model = build_model(tmp_path, "qwen3", torch.bfloat16, **REAL_WIDTHS["qwen3"])
    memory = ["--no-enable-extensible-kv-cache", "--gpu-memory-utilization", 0.5]
    with serve(model, *ENGINE, "--skip-tokenizer-init", memory=memory) as server:
        log = server.log
    reserved = float(re.search(r"Reserving (\S+) GiB for CUDA graphs", log)[1])
    available = float(re.search(r"Available KV cache memory: (\S+) GiB", log)[1])
    tokens = int(re.search(r"KV cache size: (\S+) tokens", log)[1].replace(",", ""))
    assert reserved >= 0.05
    assert tokens * 3 * 8 * 256 * 2 / 2**30 == pytest.approx(available - reserved, abs=0.02)


@pytest.mark.parametrize("model_type", ["qwen3", "gemma2", "deepseek_v2"])
def test_default_memory_settings(tmp_path, model_type):
    """The cache takes the whole card, and is sized by steps that have only the null block."""
    model = build_model(tmp_path, model_type, torch.bfloat16, **REAL_WIDTHS[model_type])
    with serve(model, "--skip-tokenizer-init", memory=[]) as server:
        completions = complete(server, random_prompts([1900, 300, 33], 50_000), 40, together=True)
        assert server.call("report")["graphs"]["whole step"] > 0
    assert_as_close_as_transformers_bf16(model, completions)
