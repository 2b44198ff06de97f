"""Where vLLM's models read a config unlike Transformers, which would change their answers."""

from collections.abc import Iterator
from typing import Any

from vllm.config import CacheConfig, ModelConfig
from vllm.transformers_utils.config import iter_rope_parameters

DEEPSEEK = ("DeepseekForCausalLM", "DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM")
_QWEN2 = ("Qwen2ForCausalLM", "Qwen2MoeForCausalLM")  # vLLM has classes for them in 0.34 alone.
# By Transformers' model type
_WITHOUT_WINDOWS = ("gemma", "glm", "glm4", "granite", "granitemoe", "llama", "olmo", "olmo2")
_WITH_ONE_WINDOW = ("mixtral", "phi3", "phimoe", "qwen3_moe", "starcoder2")  # in every layer
_FULLY_ROTARY = (
    *("deepseek_v2", "deepseek_v3", "gemma", "gemma2", "gemma3_text", "granite", "granitemoe"),
    *("llama", "ministral", "mistral", "mixtral", "olmo", "olmo2", "qwen2", "qwen2_moe", "qwen3"),
    *("qwen3_moe", "smollm3"),
)
_LOGIT_KEYS = "logit_scale", "logits_scaling", "final_logit_softcapping"
_ALWAYS_RENORMALISED = ("qwen3_5_moe_text", "qwen3_vl_moe_text")
MROPE_SECTIONS = {  # Transformers' defaults, where M-RoPE's axes always take turns
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), (11, 11, 10)),
    **dict.fromkeys(("qwen3_vl_text", "qwen3_vl_moe_text"), (24, 20, 20)),
}


def _implied_settings(config: Any, architecture: str) -> dict[str, Any]:
    """Return what Transformers' model does without saving it, under the names that vLLM's reads."""
    rope = vars(config).get("rope_parameters") or {}
    if "llama_4_scaling_beta" in rope and config.model_type == "ministral3":
        length = "original_max_position_embeddings"
        return {"llama_4_scaling": {"beta": rope["llama_4_scaling_beta"], length: rope[length]}}
    match architecture:
        case "AfmoeForCausalLM":
            return {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1}
        case "DeepseekV3ForCausalLM":
            return {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
        case "Glm4MoeLiteForCausalLM":
            return _leading_dense_layers(config)
        case "HYV3ForCausalLM":
            always = {"route_norm": True, "qk_norm": True}
            width = {"expert_hidden_dim": config.moe_intermediate_size}
            return always | width | _leading_dense_layers(config)
        case "MiMoV2FlashForCausalLM" if "mlp_layer_types" in vars(config):
            return _mimo_settings(config)
        case "MiniMaxM2ForCausalLM":
            rotary_dim = int(config.head_dim * rope.get("partial_rotary_factor", 1))
            return {"scoring_func": "sigmoid", "use_routing_bias": True, "rotary_dim": rotary_dim}
    return {}


def _leading_dense_layers(config: Any) -> dict[str, int]:
    """Count the dense layers. The checkpoint check stops a model in which they are not first."""
    return {"first_k_dense_replace": (vars(config).get("mlp_layer_types") or []).count("dense")}


def _mimo_settings(config: Any) -> dict[str, Any]:
    full, sliding = (config.rope_parameters[f"{kind}_attention"] for kind in ("full", "sliding"))
    return {
        "hybrid_layer_pattern": [int(kind == "sliding_attention") for kind in config.layer_types],
        "moe_layer_freq": [int(kind == "sparse") for kind in config.mlp_layer_types],
        "layernorm_epsilon": config.rms_norm_eps,
        "rope_theta": full["rope_theta"],
        "partial_rotary_factor": full.get("partial_rotary_factor", 1.0),
        "swa_rope_theta": sliding["rope_theta"],
        "swa_num_attention_heads": config.num_attention_heads,
        "swa_num_key_value_heads": 2 * config.num_key_value_heads,
        "swa_head_dim": config.head_dim,
        "swa_v_head_dim": config.v_head_dim,
        "add_swa_attention_sink_bias": True,
    }


def _spell_out_kimi_linear(config: Any) -> None:
    """Fill vLLM's own config class from a config that Transformers saved, under its names."""
    saved = vars(config)
    if config.linear_attn_config is not None or "layer_types" not in saved:
        return
    kinds = list(enumerate(config.layer_types, 1))
    config.linear_attn_config = {
        "kda_layers": [layer for layer, kind in kinds if kind == "linear_attention"],
        "full_attn_layers": [layer for layer, kind in kinds if kind == "full_attention"],
        "num_heads": saved["linear_num_heads"],
        "head_dim": saved["linear_head_dim"],
        "short_conv_kernel_size": saved["linear_conv_kernel_dim"],
    }
    saved.update(_leading_dense_layers(config), mla_use_nope=True)


def _spell_out_mrope(config: Any, head_size: int) -> None:
    """Transformers gives time every pair that height and width leave. vLLM wants them counted."""
    rope = config.rope_parameters
    pairs = int(head_size * rope.get("partial_rotary_factor", 1)) // 2
    sections = rope.get("mrope_section") or MROPE_SECTIONS[config.model_type]
    height, width = (len(range(axis, pairs, 3)[: sections[axis]]) for axis in (1, 2))
    rope.update(mrope_section=[pairs - height - width, height, width], mrope_interleaved=True)


def _is_native(config: Any) -> bool:
    """Tell whether its class is that of one of Transformers' models, and not remote code."""
    return type(config).__module__.startswith("transformers.models.")


def _drop_stray_keys(model: ModelConfig, cache: CacheConfig) -> None:
    """Drop what Transformers' model ignores and vLLM would heed, as converted configs may have."""
    config = model.hf_text_config
    lacks_window = config.model_type in (*_WITHOUT_WINDOWS, "nemotron_h")
    if lacks_window and vars(config).pop("sliding_window", None):
        cache.sliding_window = None
    is_uniform = config.model_type in (*_WITHOUT_WINDOWS, *_WITH_ONE_WINDOW)
    if is_uniform and vars(config).pop("layer_types", None):
        cache.sliding_window = model.get_sliding_window()
    if config.model_type == "gpt_bigcode" and vars(config).pop("head_dim", None):
        model.model_arch_config = model.get_model_arch_config()
    for rope in iter_rope_parameters(config) if config.model_type in _FULLY_ROTARY else ():
        rope.pop("partial_rotary_factor", None)
        vars(config).pop("partial_rotary_factor", None)
        if not model.is_multimodal_model:  # as in a language model cut out of Qwen3-VL
            rope.pop("mrope_section", None)
    # A model with images may read such a key from a text config whose class lacks it.
    if _is_native(config) and config is model.hf_config:
        for key in _LOGIT_KEYS:
            if not hasattr(type(config), key):
                vars(config).pop(key, None)


def spell_out_config(model: ModelConfig, cache: CacheConfig) -> None:
    """Rewrite a config so that vLLM's model reads in it what Transformers' does."""
    config = model.hf_text_config
    if type(config).__module__.startswith("transformers."):
        _drop_stray_keys(model, cache)
    for rope in iter_rope_parameters(config):
        for key in [key for key, value in rope.items() if value is None and key != "factor"]:
            del rope[key]
        if type(rope.get("factor")) is int:  # vLLM would take it for a list.
            rope["factor"] = float(rope["factor"])
    for key, value in _implied_settings(config, model.architecture).items():
        vars(config).setdefault(key, value)
    if config.model_type in MROPE_SECTIONS and model.is_multimodal_model:
        _spell_out_mrope(config, model.get_head_size())
    if config.model_type == "gpt_oss" and config.rope_parameters["rope_type"] == "yarn":
        config.rope_parameters = {"beta_fast": 32.0, "beta_slow": 1.0} | config.rope_parameters
    if config.model_type in _ALWAYS_RENORMALISED:
        config.norm_topk_prob = True
    if model.architecture == "MiMoV2FlashForCausalLM":
        # A checkpoint's sliding_window_size leaves out the query, which vLLM takes it to count.
        config.sliding_window_size = config.sliding_window
    if model.architecture == "KimiLinearForCausalLM":
        _spell_out_kimi_linear(config)
        # vLLM would pad each rank's share of an expert for its own kernels.
        config.min_moe_intermediate_per_partition = 0
    if config.model_type == "llama4_text":
        # vLLM replaces the config's value with this one, or else decides by --max-model-len.
        tuning = {"attn_temperature_tuning": config.attn_temperature_tuning}
        model.override_generation_config = tuning | model.override_generation_config
    if model.architecture in DEEPSEEK:
        is_grouped = vars(config).get("topk_method", "greedy") != "greedy"
        for key in "n_group", "topk_group":
            setattr(config, key, (is_grouped and vars(config).get(key)) or 1)
        if not config.n_shared_experts:  # vLLM wants None for none, which the class rejects.
            vars(config)["n_shared_experts"] = None


def _mla_settings(config: Any) -> Iterator[str]:
    """vLLM's DeepSeek has no biases, and takes any rotary scaling for the YaRN of DeepSeek's."""
    rope = vars(config).get("rope_parameters") or {}
    yield from (key for key in ("attention_bias", "mlp_bias") if vars(config).get(key))
    if rope.get("rope_type", "default") == "default":
        return
    if not rope["rope_type"].endswith("yarn"):  # vLLM renames it as it builds the model.
        yield f"{rope['rope_type']} rotary scaling"
    if rope.get("attention_factor") is not None:
        yield "a rotary attention_factor"
    if not rope.get("truncate", True):
        yield "YaRN without truncate"
    scales = rope.get("mscale"), rope.get("mscale_all_dim")
    if not all(scales) and (scales[0] not in (None, 1) or scales[1]):
        yield "only one of mscale and mscale_all_dim"


def settings_for_transformers(model: ModelConfig) -> Iterator[str]:
    """Yield the settings that vLLM's own class ignores or rejects, and Transformers' code heeds."""
    config, name = model.hf_text_config, model.architecture
    if model.using_transformers_backend():
        return
    has_head = model.runner_type == "generate"
    if not has_head:  # vLLM builds a Qwen3Model or its classifier from Qwen3ForCausalLM.
        name = model.registry.inspect_model_cls(model.architectures, model)[0].architecture
    lacks_biases = name in ("GraniteMoeForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM")
    has_windows = len(set(getattr(config, "layer_types", None) or ())) > 1
    if has_windows and name in (*_QWEN2, "Qwen3ForCausalLM"):
        is_reached = 0 < (config.sliding_window or 0) < model.max_model_len
        yield from ["a sliding window in only some layers"] * (has_head or is_reached)
    if lacks_biases and getattr(config, "attention_bias", False):
        yield "attention_bias"
    if name in ("Qwen3ForCausalLM", "MistralForCausalLM") and config.hidden_act != "silu":
        yield f"the activation {config.hidden_act}"
    if name == "Gemma2ForCausalLM" and has_head and not config.tie_word_embeddings:
        yield "a head that is not tied"
    if name in _QWEN2 and model.get_head_size() * config.num_attention_heads != config.hidden_size:
        yield "head_dim"
    if name == "Qwen2MoeForCausalLM" and not getattr(config, "qkv_bias", True):
        yield "qkv_bias: false"
    if name in (*DEEPSEEK, "Glm4MoeLiteForCausalLM") and _is_native(config):
        yield from _mla_settings(config)


def returns_a_spent_residual(layer: object) -> bool:
    """Tell whether a layer returns a pair as Llama's does, whose first part is already the sum."""
    return type(layer).__name__ == "Exaone4DecoderLayer"


def unread_parameters(model: Any) -> set[str]:
    """Name what vLLM builds and never reads. In 0.34, AXK1's dense layers have a norm too many."""
    return {
        f"{name}.post_mlp_layernorm.weight"
        for name, layer in model.named_modules()
        if type(layer).__name__ == "AXK1DecoderLayer" and not getattr(layer, "is_layer_sparse", 1)
    }
