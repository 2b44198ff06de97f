"""The keys of a config that the decoder understands. Any other may change what a model computes."""

from collections.abc import Iterator
from typing import Any

# What the decoder, or vLLM's code around it, reads for every family
_READ = """
    architectures model_type dtype torch_dtype head_dtype quantization_config compression_config
    hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim
    vocab_size max_position_embeddings tie_word_embeddings max_seq_len max_sequence_length
    model_max_length
"""
# Training's settings, and notes that tools leave
_INERT = """
    transformers_version transformers.js_config auto_map is_llama_config use_cache is_decoder
    cache_implementation attn_implementation return_dict output_attentions output_hidden_states
    output_router_logits chunk_size_feed_forward id2label label2id problem_type finetuning_task
    task_specific_params tokenizer_class initializer_range pretraining_tp gradient_checkpointing
    attention_dropout router_aux_loss_coef router_jitter_noise aux_loss_alpha seq_aux ep_size
    torchscript use_bfloat16 tf_legacy_loss tie_encoder_decoder unsloth_fixed unsloth_version
"""
# Keys that change nothing at these values
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "add_cross_attention": (False, None),
    "attention_bias": (False, None),
    "hidden_activation": ("gelu_pytorch_tanh", None),
    "is_causal": (True,),
    "is_encoder_decoder": (False, None),
    "mlp_bias": (False, None),
    "partial_rotary_factor": (1, None),
    "pruned_heads": ({}, None),
    "reorder_and_upcast_attn": (False, None),
    "rope_interleave": (True,),
    "rope_interleaved": (False, None),
    "scale_attn_by_inverse_layer_idx": (False, None),
    "shared_expert_intermediate_size": (0, None),
    "use_bidirectional_attention": (False, None),
    "use_mrope": (False, None),
    "use_sliding_window": (False, None),
}

# Transformers moves the older spellings of the last into it.
_ROTARY = "rms_norm_eps hidden_act rope_theta rope_scaling rope_parameters"
_QWEN = f"{_ROTARY} use_sliding_window sliding_window max_window_layers"
_GEMMA = f"""
    {_ROTARY} attention_bias hidden_activation layer_types sliding_window sliding_window_size
    query_pre_attn_scalar final_logit_softcapping
"""
_EXPERTS = "num_local_experts num_experts_per_tok"
_DEEPSEEK = f"""
    {_ROTARY} n_routed_experts n_shared_experts num_experts_per_tok moe_intermediate_size
    first_k_dense_replace moe_layer_freq norm_topk_prob scoring_func topk_method n_group topk_group
    routed_scaling_factor num_nextn_predict_layers
"""
_LATENT = f"""
    {_DEEPSEEK} kv_lora_rank q_lora_rank qk_nope_head_dim qk_rope_head_dim qk_head_dim v_head_dim
"""
_BIGCODE = """
    n_positions n_ctx n_embd n_layer n_head n_inner activation_function layer_norm_epsilon
    multi_query scale_attn_weights attention_softmax_in_fp32 scale_attention_softmax_in_fp32
    resid_pdrop embd_pdrop attn_pdrop summary_type summary_use_proj summary_activation
    summary_proj_to_labels summary_first_dropout inference_runner validate_runner_input
    max_batch_size pad_key_length pre_allocate_kv_cache
"""

# Each family's model types, and its own keys. "transformer" is Mistral's own format.
_FAMILIES = {
    "DeepseekForCausalLM": ("deepseek", _DEEPSEEK),
    "DeepseekV2ForCausalLM": ("deepseek_v2", _LATENT),
    "DeepseekV3ForCausalLM": ("deepseek_v3 kimi_k2", f"{_LATENT} rope_interleave"),
    "GPTBigCodeForCausalLM": ("gpt_bigcode", _BIGCODE),
    "GemmaForCausalLM": ("gemma", f"{_ROTARY} attention_bias"),
    "Gemma2ForCausalLM": ("gemma2", f"{_GEMMA} attn_logit_softcapping"),
    "Gemma3ForCausalLM": ("gemma3_text", f"{_GEMMA} rope_local_base_freq sliding_window_pattern"),
    "GraniteMoeForCausalLM": (
        "granitemoe",
        f"{_ROTARY} {_EXPERTS} attention_bias attention_multiplier embedding_multiplier "
        "residual_multiplier logits_scaling",
    ),
    "LlamaForCausalLM": ("llama", f"{_ROTARY} attention_bias mlp_bias"),
    "MistralForCausalLM": (
        "mistral ministral transformer",
        f"{_ROTARY} sliding_window layer_types",
    ),
    "MixtralForCausalLM": ("mixtral", f"{_ROTARY} {_EXPERTS} sliding_window"),
    "Qwen2ForCausalLM": ("qwen2", f"{_QWEN} layer_types"),
    "Qwen3ForCausalLM": ("qwen3", f"{_QWEN} layer_types attention_bias"),
    "Qwen3MoeForCausalLM": (
        "qwen3_moe",
        f"{_QWEN} {_EXPERTS} num_experts attention_bias moe_intermediate_size norm_topk_prob "
        "decoder_sparse_step mlp_only_layers qkv_bias use_qk_norm",
    ),
}

# The kinds of rotary embedding that are one fixed table: the keys that each needs, and may have
_ROPE_TYPES = {
    "default": ("", ""),
    "linear": ("factor", ""),
    "llama3": ("factor low_freq_factor high_freq_factor original_max_position_embeddings", ""),
    "yarn": (
        "factor original_max_position_embeddings",
        "beta_fast beta_slow mscale mscale_all_dim attention_factor truncate",
    ),
}


def _is_neutral(key: str, value: Any) -> bool:
    """A key that is null counts as absent, unless null is known to mean something."""
    return value in _NEUTRAL.get(key, (None,))


def unknown_keys(architecture: str, config: Any) -> Iterator[str]:
    """Yield each key that the decoder would not heed as vLLM's model does."""
    model_types, own = _FAMILIES[architecture]
    known = f"{_READ} {_INERT} {own}".split()
    if config.model_type not in model_types.split():
        yield "model_type"
    for key, value in config.to_dict().items():
        is_a_note = key.startswith("_") or key.endswith("_token_id")
        if not (key in known or is_a_note or _is_neutral(key, value)):
            yield key


def unknown_rope_keys(rope: dict[str, Any]) -> Iterator[str]:
    """Yield the same of one layer's `rope_parameters`, and any that it needs and leaves open."""
    if rope.get("rope_type") not in _ROPE_TYPES:
        yield "rope_type"
        return
    needed, optional = _ROPE_TYPES[rope["rope_type"]]
    known = f"rope_type type rope_theta {needed} {optional}".split()
    yield from (key for key in ("rope_theta", *needed.split()) if rope.get(key) is None)
    yield from (key for key, value in rope.items() if not (key in known or _is_neutral(key, value)))
