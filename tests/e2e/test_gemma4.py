"""Gemma 4's text, in fused layers, gives Transformers' fp32 log-probabilities."""

import pytest
import torch

from tests.e2e import forked
from tests.e2e.quantised import BY_TENSOR, quantise_model
from tests.e2e.seeded import TINY, build_model, random_prompts
from tests.e2e.test_families import check

pytestmark = pytest.mark.slow

GEMMA4 = TINY | {
    "global_head_dim": 64,
    "sliding_window": 20,
    "final_logit_softcapping": 5.0,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size_per_layer_input": 320,
}
SHARED_LAYERS = {
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
}
EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 48,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
}


@pytest.mark.parametrize(
    ("settings", "kernels"),
    [
        pytest.param(SHARED_LAYERS, ["gate_and_mul"], id="shared layers and per-layer embeddings"),
        pytest.param(EXPERTS, ["route", "grouped_matmul"], id="experts and keys as values"),
    ],
)
def test_gemma4(tmp_path, settings, kernels):
    model = build_model(tmp_path, "gemma4_text", **GEMMA4, **settings)
    arguments = "--block-size", 16, "--max-cudagraph-capture-size", 8  # A replay counts no launch.
    report = check(model, *arguments, without=[{"sliding_window": 21}])
    assert report["model"] == "Gemma4ForCausalLM"
    assert report["fused"]
    assert report["graphs"]["whole step"] > 0
    assert report["compiled_modules"] == []
    kernels = [*kernels, "norm", "rotary", "attention"]
    assert {f"{name}_kernel" for name in kernels} <= report["launches"].keys()
    assert "write_kv_cache_kernel" not in report["launches"]


def test_a_shared_fp8_cache_is_read_with_the_scales_that_wrote_it(tmp_path):
    """So it makes no difference whether a checkpoint repeats them for the layers that only read."""
    answers = []
    for layers in 2, 4:
        model = build_model(tmp_path / f"{layers}", "gemma4_text", **GEMMA4, **SHARED_LAYERS)
        scales = {
            f"model.layers.{layer}.self_attn.{part}_scale": torch.tensor([scale])
            for layer in range(layers)
            for part, scale in (("k", 0.25), ("v", 0.5))
        }
        checkpoint = quantise_model(
            model, "compressed fp8 by channel", ["re:.*self_attn", "re:.*per_layer.*"], scales,
            modules=r"mlp\.\w+_proj$", kv_cache_scheme=BY_TENSOR,
        )  # fmt: skip
        with forked.engine(checkpoint) as call:
            answers.append(call(forked.complete, random_prompts([12], TINY["vocab_size"])))
    torch.testing.assert_close(*answers, rtol=0, atol=0)
