"""State-space, Kimi, Llama 4 and gpt-oss layers of real widths, in bf16 with graphs on."""

import pytest
import torch

from tests.e2e.seeded import (
    SAMPLED,
    assert_as_close_as_transformers_bf16,
    build_model,
    complete,
    random_prompts,
)
from tests.e2e.server import serve
from tests.e2e.tiny_configs import HAS_OLD_MAMBA2
from vllm_plugin.compat.releases import is_older_than

pytestmark = pytest.mark.gpu

VOCABULARY = 32_768
ENGINE = ["--dtype", "bfloat16", "--skip-tokenizer-init", "--max-model-len", 4096]
ENGINE += ["--max-num-seqs", 16, "--max-num-batched-tokens", 1024, "--enable-prefix-caching"]
_HYBRID = ["linear_attention", "full_attention", "linear_attention"]
# What Transformers' defaults do not give. Experts are fewer than published, and as wide.
REAL_WIDTHS = {
    "mamba2": {"num_hidden_layers": 2, "n_groups": 1 if HAS_OLD_MAMBA2 else 8},  # Codestral Mamba
    "nemotron_h": {  # Nemotron 3 Nano
        "layers_block_type": [*_HYBRID, "moe", "mlp"], "hidden_size": 2688,
        "num_key_value_heads": 2, "mamba_num_heads": 64, "intermediate_size": 1856,
        "n_routed_experts": 16, "num_experts_per_tok": 6, "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712, "routed_scaling_factor": 2.5,
    },
    "granitemoehybrid": {  # Granite 4.0 H Tiny
        "num_hidden_layers": 3, "layer_types": _HYBRID, "hidden_size": 1536,
        "num_attention_heads": 12, "num_key_value_heads": 4, "attention_multiplier": 0.08,
        "mamba_n_heads": 48, "mamba_d_state": 128, "position_embedding_type": "nope",
        "intermediate_size": 512, "num_local_experts": 16, "num_experts_per_tok": 6,
        "max_position_embeddings": 4096,
    },
    "falcon_h1": {  # Falcon-H1 1.5B
        "num_hidden_layers": 2, "hidden_size": 2048, "intermediate_size": 4608, "head_dim": 128,
        "num_attention_heads": 8, "num_key_value_heads": 2, "mamba_d_ssm": 3072,
        "mamba_n_heads": 48, "mamba_chunk_size": 128, "mamba_rms_norm": True,
        "mamba_norm_before_gate": False,
    },
    "kimi_linear": {
        "num_hidden_layers": 3, "layer_types": _HYBRID, "num_local_experts": 16, "pad_token_id": 0,
    },
    "llama4_text": {  # Scout, with chunks that these prompts outgrow
        "num_hidden_layers": 2, "no_rope_layers": [1, 0], "num_local_experts": 4,
        "attention_chunk_size": 512, "floor_scale": 512,
    },
    "gpt_oss": {"num_hidden_layers": 2, "num_local_experts": 8},
}  # fmt: skip


@pytest.mark.parametrize("model_type", REAL_WIDTHS)
def test_seeded_models_of_real_widths(tmp_path, model_type):
    if model_type == "kimi_linear" and is_older_than("0.36.0"):
        pytest.skip("Kimi Linear is refused")
    settings = REAL_WIDTHS[model_type] | {"vocab_size": VOCABULARY}
    model = build_model(tmp_path, model_type, torch.bfloat16, **settings)
    prompts = random_prompts([2300, 1100, 300, 33, 1], VOCABULARY)
    with serve(model, *ENGINE) as server:
        if model_type != "kimi_linear":  # vLLM's kernel for its prompts reads their lengths.
            server.call("forbid_waiting")
        prefills = complete(server, prompts, 2)
        decodes = complete(server, [prompts[0] + prompts[3]], 40, **SAMPLED)
        assert server.metric("prefix_cache_hits_total") > 0
        for size in 1, 3, 16:
            lengths = [500, *range(5, 5 + 17 * (size - 1), 17)]
            decodes += complete(server, random_prompts(lengths, VOCABULARY, size), 60, **SAMPLED)
        report = server.call("report")
    assert_as_close_as_transformers_bf16(model, prefills)
    assert_as_close_as_transformers_bf16(model, decodes)
    assert {"full", "whole step"} & report["graphs"].keys()
    assert report["compiled_modules"] == []
    assert not report["flashinfer"]
