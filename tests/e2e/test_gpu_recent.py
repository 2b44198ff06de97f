"""Qwen3.5, Gemma 4 and gpt-oss at their real widths, in bf16 and with graphs on."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import torch
from safetensors.torch import load_file, save_file

from tests.e2e.catalogue import widths
from tests.e2e.quantised import quantise_gpt_oss
from tests.e2e.seeded import (
    SAMPLED,
    assert_as_close_as_transformers_bf16,
    build_model,
    complete,
    random_prompts,
)
from tests.e2e.server import serve
from tests.e2e.test_gpu import ENGINE

pytestmark = pytest.mark.gpu

DELTA_NET = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
DELTA_NET |= {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "mamba_ssm_dtype": "float32",
}
QWEN_EXPERTS = {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
QWEN_EXPERTS |= {"shared_expert_intermediate_size": 512}
GEMMA = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA |= {"global_head_dim": 512, "sliding_window": 512, "vocab_size_per_layer_input": 50_304}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 16, "top_k_experts": 8}
GEMMA_EXPERTS |= {"moe_intermediate_size": 704, "hidden_size_per_layer_input": 0}
GEMMA_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
MODELS = {
    "Qwen3.5-9B": ("qwen3_5_text", widths(4096, 12_288, 16, 4, 256, **DELTA_NET)),
    "Qwen3.5-35B": ("qwen3_5_moe_text", widths(2048, 512, 16, 2, 256, **DELTA_NET | QWEN_EXPERTS)),
    "Gemma 4 E4B": (
        "gemma4_text",
        widths(2560, 10_240, 8, 2, 256, **GEMMA, num_kv_shared_layers=2),
    ),
    "Gemma 4 26B": ("gemma4_text", widths(2816, 2112, 16, 8, 256, **GEMMA | GEMMA_EXPERTS)),
    "gpt-oss": ("gpt_oss", widths(2880, 2880, 64, 8, 64, num_hidden_layers=2, num_local_experts=8)),
}


def scale_queries(model):
    """Gemma 4 does not scale attention's scores, so seeded ones make it chaotic in bf16."""
    tensors = load_file(model / "model.safetensors")
    for name, weight in tensors.items():
        if name.endswith("q_norm.weight"):
            weight *= len(weight) ** -0.5
    save_file(tensors, model / "model.safetensors", {"format": "pt"})


def complete_with_a_preemption(server, prompts):
    with ThreadPoolExecutor(1) as pool:
        answers = pool.submit(complete, server, prompts, 400, together=True, **SAMPLED)
        while not server.metric("num_preemptions_total"):
            assert not answers.done()
            time.sleep(0.02)
            requests.post(f"{server.url}/reset_prefix_cache?reset_running_requests=true")
        return answers.result()


@pytest.mark.parametrize("name", MODELS)
def test_prompts_decodes_a_prefix_hit_and_a_preemption(tmp_path, name):
    model_type, settings = MODELS[name]
    model = build_model(tmp_path / "model", model_type, torch.bfloat16, **settings)
    if model_type == "gemma4_text":
        scale_queries(model)
    checkpoint = quantise_gpt_oss(model) if model_type == "gpt_oss" else model
    prompts = random_prompts([1900, 1100, 300, 33, 21], 50_000)
    with serve(checkpoint, *ENGINE, "--skip-tokenizer-init") as server:
        server.call("forbid_waiting")
        prefills = complete(server, prompts[:-1], 2) + complete(server, prompts[-1:], 2)
        decodes = complete(server, [prompts[0] + prompts[-1]], 40, **SAMPLED)
        assert server.metric("prefix_cache_hits_total") > 0
        for size in 3, 8, 32:
            lengths = [1040, *range(5, 5 + 17 * (size - 1), 17)]
            decodes += complete(server, random_prompts(lengths, 50_000, size), 40, **SAMPLED)
        preempted = complete_with_a_preemption(server, random_prompts([700, 9], 50_000, 1))
        report = server.call("report")
    for completions in prefills, decodes, preempted:
        assert_as_close_as_transformers_bf16(model, completions)
    assert report["fused"]
    assert report["graphs"].keys() >= {"whole step", "piecewise"}
    assert report["prompt_graphs"] == "MixedGraphs"
    assert report["compiles"] == {}
    assert report["compiled_modules"] == []
