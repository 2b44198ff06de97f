"""The fused families, as the tests build them."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Entry:
    architecture: str
    tiny: dict  # beside TINY
    # Changes to the config that each take one feature out, which must change the answers.
    without: list = field(default_factory=list)
    real_widths: dict | None = None  # for the GPU
    real_weights: str | None = None


SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3_ROPE = {**SCALED, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 1e4}
NO_SCALING = {"rope_parameters": PLAIN_ROPE}
WINDOW_EDGES = [{"sliding_window": 19}, {"sliding_window": 21}]
GEMMA = {"sliding_window": 20, "query_pre_attn_scalar": 24, "final_logit_softcapping": 3.0}
LATENT = {
    "num_key_value_heads": 4, "head_dim": 16, "kv_lora_rank": 64, "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16, "v_head_dim": 48, "first_k_dense_replace": 1, "n_routed_experts": 12,
    "num_experts_per_tok": 3, "moe_intermediate_size": 48, "n_shared_experts": 2, "n_group": 4,
    "topk_group": 2, "routed_scaling_factor": 2.5,
    "rope_parameters": {**SCALED, "rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7},
}  # fmt: skip
DEEPSEEK_FEATURES = [NO_SCALING, {"topk_group": 4}, {"routed_scaling_factor": 1.0}]


def widths(hidden, inner, heads, kv_heads, head_size, **settings):
    usual = {"num_hidden_layers": 3, "vocab_size": 50_304, "max_position_embeddings": 16_384}
    usual["tie_word_embeddings"] = False  # Tied, a seeded Gemma only repeats its last token.
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "head_dim": head_size}
    return (
        usual | sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads} | settings
    )


# By Transformers' model type. Real widths are those of the model in the comment.
FAMILIES = {
    "llama": Entry(
        "LlamaForCausalLM",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE},
        [NO_SCALING],
        widths(  # Llama-3.2-1B
            2048, 8192, 32, 8, 64, vocab_size=128_256, tie_word_embeddings=True,
            rope_parameters={
                **LLAMA3_ROPE, "rope_theta": 5e5, "factor": 32.0,
                "original_max_position_embeddings": 8192,
            },
        ),
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ),
    "mistral": Entry("MistralForCausalLM", {"sliding_window": 20}, WINDOW_EDGES),
    "qwen2": Entry(
        "Qwen2ForCausalLM",
        {
            "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1,
            "rope_parameters": {**SCALED, "rope_type": "yarn"}, "tie_word_embeddings": True,
        },
        [NO_SCALING, *WINDOW_EDGES],
    ),
    "qwen3": Entry(
        "Qwen3ForCausalLM",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
        [NO_SCALING],
        widths(4096, 12_288, 32, 8, 128, vocab_size=151_936),  # Qwen3-8B
    ),
    "gemma": Entry(
        "GemmaForCausalLM", {"num_key_value_heads": 1}, [{"hidden_act": "silu"}],
        widths(2048, 16_384, 8, 1, 256),  # Gemma-2B
    ),
    "gemma2": Entry(
        "Gemma2ForCausalLM",
        {**GEMMA, "attn_logit_softcapping": 2.0},
        [{"attn_logit_softcapping": None}, {"final_logit_softcapping": None}, *WINDOW_EDGES],
        widths(3584, 14_336, 16, 8, 256, sliding_window=1024),  # Gemma-2-9B
    ),
    "gemma3_text": Entry(
        "Gemma3ForCausalLM",
        {
            **GEMMA, "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "sliding_attention": PLAIN_ROPE,
                "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
            },
        },
        [
            {"rope_parameters": {"sliding_attention": PLAIN_ROPE, "full_attention": PLAIN_ROPE}},
            *WINDOW_EDGES,
        ],
        widths(1152, 6912, 4, 1, 256, sliding_window=512, sliding_window_pattern=3),  # Gemma-3-1B
    ),
    "gpt_bigcode": Entry(
        "GPTBigCodeForCausalLM", {"num_key_value_heads": 1, "head_dim": 24},
        [{"scale_attn_weights": False}],
        widths(2048, 8192, 16, 1, 128),  # SantaCoder
    ),
    "mixtral": Entry(
        "MixtralForCausalLM", {"num_local_experts": 4}, [{"num_experts_per_tok": 1}],
        widths(4096, 14_336, 32, 8, 128, num_hidden_layers=1),  # Mixtral-8x7B
    ),
    "qwen3_moe": Entry(
        "Qwen3MoeForCausalLM",
        {
            "num_experts": 10, "num_experts_per_tok": 3, "moe_intermediate_size": 48,
            "norm_topk_prob": True, "mlp_only_layers": [0],
        },
        [{"norm_topk_prob": False}],
        widths(2048, 6144, 32, 4, 128, num_hidden_layers=2, norm_topk_prob=True),  # Qwen3-30B-A3B
    ),
    "granitemoe": Entry(
        "GraniteMoeForCausalLM",
        {
            "head_dim": 24, "num_local_experts": 6, "attention_multiplier": 0.3,
            "embedding_multiplier": 6.0, "residual_multiplier": 0.4, "logits_scaling": 2.0,
        },
        [{"residual_multiplier": 1.0}, {"embedding_multiplier": 1.0}, {"logits_scaling": 1.0}],
        widths(  # Granite-3.1-1B-A400M
            1024, 512, 16, 8, 64, num_local_experts=32, num_experts_per_tok=8,
            attention_multiplier=0.015625, embedding_multiplier=12.0, residual_multiplier=0.22,
        ),
        "ibm-granite/granite-3.1-1b-a400m-instruct",
    ),
    "deepseek_v2": Entry(
        "DeepseekV2ForCausalLM",
        {**LATENT, "q_lora_rank": None, "topk_method": "group_limited_greedy"},
        DEEPSEEK_FEATURES,
        widths(  # DeepSeek-V2-Lite
            2048, 10_944, 16, 16, 64, q_lora_rank=None, first_k_dense_replace=1,
            n_routed_experts=64, num_experts_per_tok=6, moe_intermediate_size=1408,
            rope_parameters={
                **LATENT["rope_parameters"], "original_max_position_embeddings": 4096
            },
        ),
    ),
    "deepseek_v3": Entry(
        "DeepseekV3ForCausalLM",
        {**LATENT, "q_lora_rank": 80},
        [*DEEPSEEK_FEATURES, {"norm_topk_prob": False}, {"rope_interleave": False}],
        widths(  # DeepSeek-V3, with an eighth of its experts
            7168, 18_432, 128, 128, 64, num_hidden_layers=2, first_k_dense_replace=1,
            n_routed_experts=32,
        ),
    ),
    "ministral": Entry(
        "MinistralForCausalLM",
        {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
        WINDOW_EDGES,
    ),
    "phi3": Entry(
        "Phi3ForCausalLM",
        {"pad_token_id": 0, "rope_parameters": {**PLAIN_ROPE, "partial_rotary_factor": 0.75}},
        [{"rope_parameters": {**PLAIN_ROPE, "partial_rotary_factor": 1.0}}],
        widths(3072, 8192, 24, 8, 128, pad_token_id=0, partial_rotary_factor=0.75),  # Phi-4-mini
    ),
    "granite": Entry(
        "GraniteForCausalLM",
        {
            "head_dim": 24, "attention_multiplier": 0.3, "embedding_multiplier": 6.0,
            "residual_multiplier": 0.4, "logits_scaling": 2.0,
        },
        [{"residual_multiplier": 1.0}],
    ),
    "glm4": Entry("Glm4ForCausalLM", {"pad_token_id": 0}),
    "olmo": Entry("OlmoForCausalLM", {"head_dim": 24}),
    "olmo2": Entry("Olmo2ForCausalLM", {"head_dim": 24}),
    "smollm3": Entry(
        "SmolLM3ForCausalLM",
        {"pad_token_id": 0, "no_rope_layers": [1, 0]},
        [{"no_rope_layers": [1, 1]}],
    ),
    "qwen2_moe": Entry(
        "Qwen2MoeForCausalLM",
        {
            "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48,
            "shared_expert_intermediate_size": 64,
        },
        [{"norm_topk_prob": True}],
    ),
}  # fmt: skip
