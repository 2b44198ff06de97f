"""Tiny seeded models give Transformers' fp32 log-probabilities, on either target."""

import json

import pytest
import safetensors.torch
import torch

from tests.e2e.seeded import (
    TINY,
    assert_as_close_as_transformers_bf16,
    assert_equal_in_fp32,
    build_model,
    complete,
    random_prompts,
)
from tests.e2e.server import serve

# Prompts are longer than a prefill chunk and than any window here.
ENGINE = ["--skip-tokenizer-init", "--max-num-batched-tokens", 48, "--max-num-seqs", 4]
PROMPTS = random_prompts([100, 7, 61], TINY["vocab_size"])
DECODER = "TritonDecoderForCausalLM"
SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3_ROPE = {**SCALED, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TINY_SIZES = {"num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 320}
slow = pytest.mark.slow


def check(model, *arguments, served=None):
    with serve(served or model, "--dtype", "float32", *ENGINE, *arguments) as server:
        assert_equal_in_fp32(model, complete(server, PROMPTS, 5))
        return server.call("report")


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        pytest.param(
            "qwen2",
            {
                "use_sliding_window": True,
                "sliding_window": 20,
                "max_window_layers": 1,
                "rope_parameters": {**SCALED, "rope_type": "yarn"},
                "tie_word_embeddings": True,
            },
            id="qwen2",
        ),
        pytest.param(
            "llama",
            {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE},
            id="llama",
            marks=slow,
        ),
        pytest.param("mistral", {"sliding_window": 20}, id="mistral", marks=slow),
        pytest.param(
            "qwen3",
            {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
            id="qwen3",
            marks=slow,
        ),
    ],
)
def test_a_family_on_the_decoder(tmp_path, model_type, settings):
    report = check(build_model(tmp_path, model_type, **TINY, **settings))
    assert report["model"] == DECODER
    assert "write_kv_cache_kernel" not in report["launches"]  # it is fused


def test_vllms_own_model_reaches_the_kernels_through_its_layers(tmp_path):
    """Gemma 2: 1 + w norms, tanh GELU, a soft-cap, and window and global layers in turn."""
    settings = {"sliding_window": 20, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32}
    report = check(build_model(tmp_path, "gemma2", **TINY, **settings))
    assert report["model"] == "Gemma2ForCausalLM"
    kernels = ["rms_norm", "rotary", "write_kv_cache", "attention", "gated_activation"]
    assert {f"{name}_kernel" for name in kernels} <= report["launches"].keys()


@slow
@pytest.mark.parametrize(
    ("model_type", "settings", "arguments"),
    [
        pytest.param("llama", TINY, ["--model-impl", "transformers"], id="asked for"),
        pytest.param("llama", {**TINY, "hidden_act": "gelu"}, [], id="not covered"),
        pytest.param(
            "falcon",
            {**TINY_SIZES, "hidden_size": 128, "alibi": True},
            [],
            id="alibi",
        ),
        pytest.param(
            "gptj",
            {"n_embd": 160, "n_head": 2, "n_layer": 2, "rotary_dim": 20, "vocab_size": 320},
            [],
            id="partial interleaved rotary",
        ),
    ],
)
def test_other_models_take_vllms_implementation(tmp_path, model_type, settings, arguments):
    report = check(build_model(tmp_path, model_type, **settings), *arguments)
    assert report["model"] != DECODER
    assert "attention_kernel" in report["launches"]


@slow
def test_windows_without_the_hybrid_cache(tmp_path):
    settings = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
    model = build_model(tmp_path, "qwen3", **TINY, **settings)
    assert check(model, "--disable-hybrid-kv-cache-manager", "--block-size", 48)["model"] == DECODER


@slow
@pytest.mark.interpreter
def test_two_tensor_parallel_ranks(tmp_path):
    assert check(build_model(tmp_path, "qwen3", **TINY), "-tp", 2)["model"] == DECODER


@slow
def test_mistrals_own_checkpoint_format(tmp_path):
    model = build_model(tmp_path / "transformers", "mistral", **TINY, sliding_window=None)
    native = tmp_path / "mistral"
    native.mkdir()
    renames = {
        "model.": "", "embed_tokens": "tok_embeddings", "lm_head": "output",
        "input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm",
        "self_attn": "attention", "mlp": "feed_forward", "gate_proj": "w1", "down_proj": "w2",
        "up_proj": "w3", "q_proj": "wq", "k_proj": "wk", "v_proj": "wv", "o_proj": "wo",
    }  # fmt: skip
    weights = {}
    for name, weight in safetensors.torch.load_file(model / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            weight = torch.stack(weight.view(-1, 2, 16, 96).unbind(1), dim=2).view(-1, 96)
        for old, new in renames.items():
            name = name.replace(old, new)
        weights[name] = weight
    safetensors.torch.save_file(weights, native / "consolidated.safetensors")
    params = {"dim": 96, "n_layers": 2, "head_dim": 32, "hidden_dim": 160, "n_heads": 4}
    params |= {"n_kv_heads": 2, "norm_eps": 1e-6, "vocab_size": 320, "rope_theta": 1e4}
    (native / "params.json").write_text(json.dumps({**params, "max_position_embeddings": 512}))
    assert check(model, served=native)["model"] == DECODER


@pytest.mark.interpreter
def test_bf16_is_as_close_as_transformers_own(tmp_path):
    model = build_model(tmp_path, "qwen3", torch.bfloat16, **TINY)
    with serve(model, "--skip-tokenizer-init") as server:
        completions = complete(server, random_prompts([400, 300, 200], TINY["vocab_size"]), 5)
    assert_as_close_as_transformers_bf16(model, completions)
