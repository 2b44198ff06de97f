"""A tiny, valid config for any of Transformers' text models."""

import transformers
from packaging.version import Version
from transformers import AutoConfig

from tests.e2e.catalogue import FAMILIES, LATENT, PLAIN_ROPE, SCALED
from tests.e2e.seeded import TINY

WINDOW = 20
# Unlike later releases and vLLM, 5.22 clamps Nemotron-H's time steps and ignores Mamba2's groups in
# its gated norm.
HAS_OLD_MAMBA2 = Version(transformers.__version__) < Version("5.25")
_LAYERS = TINY["num_hidden_layers"]
_INNER = TINY["intermediate_size"]
_ONE_OF_EACH = ["sliding_attention", "full_attention"]

# Each under all of its names. A model gets those that its default config has.
_SIZES = TINY | {
    name: size
    for names, size in {
        "ffn_dim ffn_hidden_size first_dense_intermediate_size intermediate_size_mlp": _INNER,
        "num_experts num_local_experts n_routed_experts moe_num_experts": 8,
        "num_experts_per_tok num_experts_per_token moe_k moe_topk": 2,
        "moe_intermediate_size expert_ffn_hidden_size": 48,
        "shared_intermediate_size shared_expert_intermediate_size": 64,
        "moe_shared_expert_intermediate_size": 64,
        "sliding_window sliding_window_size attention_chunk_size": WINDOW,
        "linear_num_key_heads linear_num_value_heads linear_num_heads": 2,
        "linear_key_head_dim linear_value_head_dim linear_head_dim": 32,
        "vocab_size_per_layer_input": TINY["vocab_size"],
        "hidden_size_per_layer_input": 16,
        "pad_token_id": 0,
    }.items()
    for name in names.split()
}
_MLA = {"q_lora_rank": 80} | {
    name: LATENT[name]
    for name in (
        "num_key_value_heads", "head_dim", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim",
        "v_head_dim",
    )
}  # fmt: skip
_GROUPS = {"n_group": 4, "topk_group": 2}
_GRANITE = {
    "attention_multiplier": 0.3, "embedding_multiplier": 6.0, "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}  # fmt: skip
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 24, "mamba_d_state": 16}

# What those rules do not give, by model type.
_OWN = {
    "axk1": _GROUPS,
    "beam": _GROUPS,
    "cohere": {"logit_scale": 0.5, "use_qk_norm": True},
    "cohere2": {"logit_scale": 0.5},
    "cohere2_moe": {"logit_scale": 0.5, "num_shared_experts": 1},
    "dbrx": {
        "d_model": TINY["hidden_size"],
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 48, "moe_num_experts": 8, "moe_top_k": 2},
    },
    "deepseek_v4": {"o_groups": 2, "o_lora_rank": 32, "q_lora_rank": 80},
    "dory": {
        "layer_types": _ONE_OF_EACH, "n_input_layers": 1, "n_recurrent_layers": 1,
        "n_output_layers": 0,
        # Its scales are divided by this. Seeded ones would make each softmax an argmax.
        "initializer_range": 1.0, "ngpt_alpha_init": 0.3,
    },
    "exaone4": {"sliding_window_pattern": 2},
    "exaone_moe": {"sliding_window_pattern": 2},
    "falcon": {"ffn_hidden_size": 4 * TINY["hidden_size"]},  # vLLM takes no other
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 192},
    "gemma3n_text": {
        "num_hidden_layers": 4, "layer_types": _ONE_OF_EACH * 2, "num_kv_shared_layers": 2,
        "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0], "laurel_rank": 16,
    },
    "gemma4_text": {"global_head_dim": 64, "enable_moe_block": True, "top_k_experts": 2},
    "glm4_moe": _GROUPS | {"head_dim": 32, "use_qk_norm": True, "routed_scaling_factor": 2.5},
    "gptj": {"rotary_dim": 16},
    "granite_swa": _GRANITE,
    "granitemoe_swa": _GRANITE,
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "granitemoeshared": _GRANITE,
    "hrm_text": {"num_layers_per_stack": 1, "H_cycles": 1, "L_cycles": 2, "num_hidden_layers": 3},
    "hyperclovax": _GRANITE,
    "inkling_text": {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2},
    "kimi_linear": {"q_lora_rank": None},
    "laguna": {"layer_types": _ONE_OF_EACH[::-1], "num_attention_heads_per_layer": [4, 6]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "llama4_text": {"no_rope_layers": [1, 0], "num_experts_per_tok": 1, "attention_chunk_size": 64},
    "longcat_flash": {"num_layers": 1, "zero_expert_num": 4},
    "mamba2": {"num_heads": 6, "n_groups": 1, "state_size": 16},
    "mellum": {"layer_types": _ONE_OF_EACH},
    "mimo_v2_flash": {"head_dim": 48, "v_head_dim": 32, "sliding_window_size": WINDOW},
    "minimax_m2": {"rope_parameters": PLAIN_ROPE | {"partial_rotary_factor": 0.5}},
    "ministral3": {
        "rope_parameters": SCALED | {
            "rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
            "original_max_position_embeddings": 16, "factor": 32.0,
        },
        "sliding_window": None,
    },
    "modernbert-decoder": {"local_attention": 2 * WINDOW, "cls_token_id": 1, "sep_token_id": 2},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 24, "ssm_state_size": 16}
    | ({"time_step_min": 1e-8} if HAS_OLD_MAMBA2 else {}),
    "opt": {"word_embed_proj_dim": TINY["hidden_size"]},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},  # vLLM takes no other
    "qwen4_exp_text": {
        "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "youtu": {"pad_token_id": None},  # Transformers would zero its embedding as it loads.
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1, "sliding_window": None},
}  # fmt: skip


def tiny_config(model_type):
    """The settings for `build_model`, with a layer of each kind that the default config has."""
    if model_type in FAMILIES:
        return TINY | FAMILIES[model_type].tiny
    default = AutoConfig.for_model(model_type)
    usual = default.to_dict()
    known = {*usual, *default.attribute_map}
    settings = {name: size for name, size in _SIZES.items() if name in known}
    if "kv_lora_rank" in usual:
        settings |= _MLA
    for name in "layer_types", "mlp_layer_types":
        if kinds := list(dict.fromkeys(usual.get(name) or ())):
            settings[name] = (kinds * _LAYERS)[:_LAYERS]
    return settings | _OWN.get(model_type, {})
