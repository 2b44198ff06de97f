"""Tiny seeded models give Transformers' fp32 log-probabilities, on either target."""

import json

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.e2e.catalogue import FAMILIES
from tests.e2e.hub import commit_of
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
UNFUSED = "--additional-config", '{"fuse_layers": false}'
ALWAYS_RUN = ("gemma2", "deepseek_v3")
TINY_SIZES = {"num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 320}
SMALL_GRAPHS = "--max-cudagraph-capture-size", 32  # A replay counts no launch.
slow = pytest.mark.slow


def build_family(folder, model_type, **changes):
    return build_model(folder, model_type, **(TINY | FAMILIES[model_type].tiny | changes))


def check(model, *arguments, served=None, without=(), **variables):
    with serve(served or model, "--dtype", "float32", *ENGINE, *arguments, **variables) as server:
        completions = complete(server, PROMPTS, 5)
        # Alone, on cached blocks. Of a window's, vLLM keeps only those at a prompt's end.
        completions += complete(server, [PROMPTS[0] + PROMPTS[1]], 3, echo=False)
        assert server.metric("prefix_cache_hits_total") > 0
        report = server.call("report")
    assert_equal_in_fp32(model, completions)
    for change in without:
        with pytest.raises(AssertionError, match="not close"):
            assert_equal_in_fp32(model, completions, change)
    return report


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(name, marks=[] if name in ALWAYS_RUN else [slow]) for name in FAMILIES],
)
def test_a_family_is_fused(tmp_path, model_type):
    entry, model = FAMILIES[model_type], build_family(tmp_path, model_type)
    assert json.loads((model / "config.json").read_text())["architectures"] == [entry.architecture]
    # Latents are expanded for more than 64 new tokens.
    chunk = ["--max-num-batched-tokens", 80] if "kv_lora_rank" in entry.tiny else []
    report = check(model, *chunk, without=entry.without)
    assert report["fused"]
    assert report["graphs"]["whole step"] > 0
    if model_type not in ("gpt_bigcode", "smollm3"):  # which have layers without a rotation
        assert "write_kv_cache_kernel" not in report["launches"]


@slow
def test_gpt_bigcode_with_a_key_for_each_head(tmp_path):
    model = build_family(tmp_path, "gpt_bigcode", multi_query=False, num_key_value_heads=4)
    assert check(model)["fused"]


@pytest.mark.parametrize(
    ("model_type", "kernels"),
    [
        ("qwen3_moe", ["route", "grouped_matmul"]),
        pytest.param("gemma2", [], marks=slow),
    ],
)
def test_unfused_layers_reach_the_kernels(tmp_path, model_type, kernels):
    report = check(build_family(tmp_path, model_type), *UNFUSED, *SMALL_GRAPHS)
    assert not report["fused"]
    kernels = [*kernels, "norm", "rotary", "write_kv_cache", "attention", "activation"]
    assert {f"{name}_kernel" for name in kernels} <= report["launches"].keys()


@slow
@pytest.mark.parametrize("disabled", [0, 1])
def test_unfused_deepseek_with_and_without_mla(tmp_path, disabled):
    arguments = "--max-num-batched-tokens", 80, *UNFUSED, *SMALL_GRAPHS
    report = check(build_family(tmp_path, "deepseek_v3"), *arguments, VLLM_MLA_DISABLE=disabled)
    assert ("latent_cache_kernel" in report["launches"]) != disabled


@slow
@pytest.mark.parametrize(
    ("model_type", "settings", "arguments"),
    [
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
def test_other_models_keep_vllms_forward(tmp_path, model_type, settings, arguments):
    report = check(build_model(tmp_path, model_type, **settings), *arguments, *SMALL_GRAPHS)
    assert not report["fused"]
    assert "attention_kernel" in report["launches"]


@slow
def test_windows_without_the_hybrid_cache(tmp_path):
    settings = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
    model = build_model(tmp_path, "qwen3", **TINY, **settings)
    assert check(model, "--disable-hybrid-kv-cache-manager", "--block-size", 48)["fused"]


@slow
@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("model_type", "arguments"),
    [
        ("qwen3", ["-tp", 2]),
        ("gpt_bigcode", ["-tp", 2]),
        ("deepseek_v2", ["-tp", 2, "--max-num-batched-tokens", 80]),
        ("deepseek_v3", ["-tp", 2, "--enable-expert-parallel"]),
        ("gemma2", ["-pp", 2]),
        ("llama", ["-pp", 2]),
        ("phi3", ["-tp", 2]),
        ("olmo2", ["-tp", 2]),
        ("qwen2_moe", ["-tp", 2]),
    ],
)
def test_two_ranks(tmp_path, model_type, arguments):
    assert check(build_family(tmp_path, model_type), *arguments)["fused"]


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
    assert check(model, served=native)["fused"]


@slow
@pytest.mark.interpreter
def test_bf16_is_as_close_as_transformers_own(tmp_path):
    model = build_model(tmp_path, "qwen3", torch.bfloat16, **TINY)
    with serve(model, "--skip-tokenizer-init") as server:
        completions = complete(server, random_prompts([400, 300, 200], TINY["vocab_size"]), 5)
    assert_as_close_as_transformers_bf16(model, completions)


@slow
def test_granites_real_weights_give_transformers_greedy_tokens():
    name = FAMILIES["granitemoe"].real_weights
    question = [{"role": "user", "content": "Name the capital of France."}]
    commit = commit_of(name)
    tokenizer = AutoTokenizer.from_pretrained(name, revision=commit)
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    with serve(name, "--revision", commit, "--dtype", "float32", "--max-model-len", 256) as server:
        ((tokens, _),) = complete(server, [prompt], 6, echo=False)
        assert server.call("report")["fused"]
    with torch.inference_mode():
        model = AutoModelForCausalLM.from_pretrained(name, revision=commit, dtype=torch.float32)
        best = model(torch.tensor([tokens[:-1]])).logits[0, -6:].argmax(1)
    assert tokens[-6:] == best.tolist()
