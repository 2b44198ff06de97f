"""Configs that are unusual but valid give Transformers' answers, or a refusal."""

from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from transformers import AutoConfig

from tests.e2e import forked
from tests.e2e.catalogue import LATENT, LLAMA3_ROPE, PLAIN_ROPE
from tests.e2e.seeded import (
    TINY,
    assert_equal_in_fp32,
    build_model,
    random_prompts,
    transformers_log_probabilities,
)
from tests.e2e.test_families import build_family
from tests.e2e.test_mismatches import change
from vllm_plugin.compat.releases import is_older_than
from vllm_plugin.errors import UnsupportedError
from vllm_plugin.refusals import transformers_code

slow = pytest.mark.slow
ON_0_34 = is_older_than("0.35.0")
ALLOW_LONG = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 2.0,
    "original_max_position_embeddings": 32,
}
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
SHORT = {"max_position_embeddings": 32}
# Each has a table of 64 rows or fewer.
SHORT_TABLES = {
    "yarn": ("qwen3", {"rope_parameters": YARN}),
    "plain": ("mixtral", SHORT),
    "linear": ("qwen3", SHORT | {"rope_parameters": LINEAR}),
    "mla": ("deepseek_v2", {"rope_parameters": LATENT["rope_parameters"] | YARN}),
}


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[] if name == "yarn" else [slow]) for name in SHORT_TABLES]
)
def test_positions_past_the_rotary_table(tmp_path, case):
    model_type, changes = SHORT_TABLES[case]
    model = build_family(tmp_path, model_type, **changes)
    with forked.engine(model, ALLOW_LONG, max_num_batched_tokens=128) as call:
        assert_equal_in_fp32(model, call(forked.complete, random_prompts([125], 320)))
        assert call(forked.is_fused)


@slow
def test_positions_past_a_learned_table_are_refused(tmp_path):
    model = build_family(tmp_path, "gpt_bigcode", **SHORT)
    refusal = pytest.raises(UnsupportedError, match=r"has 32 positions\. Pass --max-model-len 32")
    with refusal, forked.engine(model, ALLOW_LONG):
        pass


@slow
@pytest.mark.parametrize(
    ("model_type", "sizes"), [("opt", {"ffn_dim": 96}), ("gptj", {"rotary_dim": 16})]
)
def test_other_families_tables_are_counted_right(tmp_path, model_type, sizes):
    if ON_0_34 and model_type == "gptj":
        pytest.skip("vLLM 0.34's own GPT-J has a rotary table, which is lengthened")
    sizes = sizes | {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = build_model(tmp_path, model_type, vocab_size=320, **SHORT, **sizes)
    refusal = pytest.raises(UnsupportedError, match=r"has 32 positions\. Pass --max-model-len 32")
    with refusal, forked.engine(model, ALLOW_LONG, max_model_len=33):
        pass


@slow
@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": LINEAR | {"factor": 2}},
        {"rope_parameters": YARN | {"beta_fast": None, "attention_factor": None}},
    ],
    ids=["an integer", "nulls"],
)
@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_rotary_settings_as_people_write_them(tmp_path, model_type, changes):
    model = change(build_model(tmp_path, model_type, **TINY), **changes)
    with forked.engine(model) as call:
        assert_equal_in_fp32(model, call(forked.complete, random_prompts([20], 320)))
        assert call(forked.is_fused)


@slow
def test_a_llama_with_a_partial_rotary_factor_that_transformers_ignores(tmp_path):
    model = build_model(tmp_path, "llama", **TINY, partial_rotary_factor=0.5)
    with forked.engine(model) as call:
        assert_equal_in_fp32(model, call(forked.complete, random_prompts([20], 320)))


@slow
def test_deepseeks_residual_may_exceed_float16(tmp_path):
    model = build_family(tmp_path, "deepseek_v2", routed_scaling_factor=16.0)
    weights = safetensors.torch.load_file(model / "model.safetensors")
    outliers = {n: w.clone() for n, w in weights.items() if ".experts." in n and "down_proj" in n}
    for weight in outliers.values():
        weight[5] *= 16_000
    with forked.engine(change(model, add=outliers), dtype="float16") as call:
        ((tokens, served),) = completions = call(forked.complete, random_prompts([24], 320))
    assert transformers_log_probabilities(model, completions, torch.float16).isnan().any()
    exact = transformers_log_probabilities(model, [(tokens, served)], torch.float32)
    torch.testing.assert_close(served, exact, rtol=0, atol=0.1)


@slow
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("deepseek_v3", {"rope_interleave": False}),
        ("deepseek_v3", {"rms_norm_eps": 0.01}),
        ("deepseek_v2", {"topk_method": "greedy"}),
        ("deepseek_v2", {"topk_method": "greedy", "n_group": None, "topk_group": None}),
        ("qwen3", {"attention_bias": True}),
        ("qwen3_moe", {"attention_bias": True}),
        ("qwen2_moe", {"head_dim": 24}),
        ("qwen2_moe", {"head_dim": 24, "qkv_bias": False}),
        ("qwen2_moe", {"head_dim": 24, "use_sliding_window": True, "sliding_window": 8}),
        ("mistral", {"hidden_act": "gelu"}),
        ("llama", {"sliding_window": 8}),
        ("qwen3", {"rope_parameters": PLAIN_ROPE | {"partial_rotary_factor": 0.5}}),
        ("gemma2", {"tie_word_embeddings": False}),
        ("deepseek_v3", {"tie_word_embeddings": True}),
    ],
    ids=str,
)
def test_settings_that_vllms_model_reads_otherwise(tmp_path, model_type, changes):
    model = build_family(tmp_path, model_type, **changes)
    with forked.engine(model) as call:
        assert_equal_in_fp32(model, call(forked.complete, random_prompts([20], 320)))
        assert call(forked.is_fused)


LONG_YARN = YARN | {"factor": 4.0, "original_max_position_embeddings": 128}


@slow
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("deepseek_v3", {"rope_parameters": LONG_YARN | {"attention_factor": 1.3}}),
        ("deepseek_v3", {"rope_parameters": LONG_YARN | {"truncate": False}}),
        ("deepseek_v3", {"rope_parameters": LONG_YARN | {"mscale_all_dim": 1.0}}),
        ("deepseek_v2", {"rope_parameters": LONG_YARN | {"mscale": 0.7}}),
        ("deepseek_v2", {"rope_parameters": LINEAR}),
        ("deepseek_v3", {"rope_parameters": LLAMA3_ROPE}),
        ("deepseek_v3", {"attention_bias": True}),
        ("deepseek_v2", {"mlp_bias": True}),
    ],
    ids=str,
)
def test_settings_that_vllms_deepseek_lacks(tmp_path, model_type, changes):
    model = build_family(tmp_path, model_type, **changes)
    # On 0.34 MLA on Transformers' code is refused, with this as the way out.
    with forked.engine(model, {"VLLM_MLA_DISABLE": "1"} if ON_0_34 else {}) as call:
        assert_equal_in_fp32(model, call(forked.complete, random_prompts([20], 320)))


ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
STRAY_LOGIT_KEYS = {"logit_scale": 0.5, "logits_scaling": 8.0, "final_logit_softcapping": 2.0}


@slow
@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        *((name, ALTERNATING) for name in ("llama", "granite", "olmo2", "mixtral", "phi3")),
        ("qwen3_moe", ALTERNATING | {"use_sliding_window": True}),
        ("mixtral", ALTERNATING | {"layer_types": ["full_attention"] * 2}),
        ("qwen3", {"rope_parameters": PLAIN_ROPE | {"mrope_section": [4, 6, 6]}}),
        *((name, {"partial_rotary_factor": 0.5}) for name in ("gemma", "granitemoe", "olmo2")),
        *((name, STRAY_LOGIT_KEYS) for name in ("llama", "olmo2")),
    ],
    ids=str,
)
def test_keys_that_transformers_model_does_not_read(tmp_path, model_type, keys):
    model = change(build_family(tmp_path, model_type), **keys)
    with forked.engine(model) as call:
        assert_equal_in_fp32(model, call(forked.complete, random_prompts([20], 320)))
        assert call(forked.is_fused)


@pytest.mark.parametrize("is_old", [True, False])
def test_muses_scaled_logits_are_refused_where_vllm_leaves_the_factor_out(monkeypatch, is_old):
    monkeypatch.setattr(transformers_code, "is_older_than", lambda release: is_old)
    model = SimpleNamespace(
        hf_text_config=AutoConfig.for_model("muse_glimmer").text_config,
        using_transformers_backend=lambda: True,
        model_impl="transformers",
        runner_type="generate",
        is_moe=False,
    )
    refused = [what for what, _ in transformers_code.unsupported_on_transformers_code(model)]
    assert refused == ["output_multiplier on Transformers' code before vLLM 0.35"] * is_old


@slow
def test_a_granite_moe_with_attention_biases(tmp_path):
    model = build_family(tmp_path / "scaled", "granitemoe", attention_bias=True)
    if ON_0_34:
        refusal = pytest.raises(UnsupportedError, match="logits_scaling on Transformers' code")
        with refusal, forked.engine(model):
            pass
        model = build_family(
            tmp_path / "plain", "granitemoe", attention_bias=True, logits_scaling=1.0
        )
    with forked.engine(model) as call:
        assert_equal_in_fp32(model, call(forked.complete, random_prompts([20], 320)))


@slow
def test_a_gemma_2_may_hold_a_copy_of_its_tied_head(tmp_path):
    model = build_family(tmp_path, "gemma2")
    head = safetensors.torch.load_file(model / "model.safetensors")["model.embed_tokens.weight"]
    with forked.engine(change(model, add={"lm_head.weight": head.clone()})) as call:
        assert_equal_in_fp32(model, call(forked.complete, random_prompts([20], 320)))
