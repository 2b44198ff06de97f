"""How each family's config describes the decoder."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vllm_plugin.models.description import Experts, Family, Latent

_ACTIVATIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def layer_kinds(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers


def _windows(config: Any) -> tuple[int | None, ...]:
    window = getattr(config, "sliding_window", None) or None
    return tuple(window if kind == "sliding_attention" else None for kind in layer_kinds(config))


def _rotary_decoder(config: Any, **differences: Any) -> Family:
    rope, heads = getattr(config, "rope_parameters", None) or {}, config.num_attention_heads
    bias = getattr(config, "attention_bias", False)
    usual = Family(
        kv_heads=config.num_key_value_heads or heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // heads,
        inner_size=config.intermediate_size,
        eps=config.rms_norm_eps,
        ropes=tuple(rope.get(kind, rope) for kind in layer_kinds(config)),
        activation=_ACTIVATIONS.get(getattr(config, "hidden_act", "")),
        qkv_bias=bias,
        output_bias=bias,
    )
    return replace(usual, **differences)


def _mistral(config: Any, **differences: Any) -> Family:
    usual = {"windows": _windows(config), "qkv_bias": False, "output_bias": False}
    return _rotary_decoder(config, **(usual | differences))


def _qwen3(config: Any, **differences: Any) -> Family:
    return _rotary_decoder(config, qk_norm=True, windows=_windows(config), **differences)


def _gemma(config: Any, **differences: Any) -> Family:
    scale = math.sqrt(config.hidden_size)
    return _rotary_decoder(config, norm="1 + w", embedding_scale=scale, **differences)


def _first_gemma(config: Any) -> Family:
    """Its released configs say "gelu" and mean the tanh form."""
    name = "gelu_new" if config.hidden_act == "gelu" else config.hidden_act
    return _gemma(config, activation=_ACTIVATIONS.get(name))


def _later_gemma(config: Any, **differences: Any) -> Family:
    return _gemma(
        config,
        activation=_ACTIVATIONS.get(config.hidden_activation),
        output_norms=True,
        windows=_windows(config),
        attention_scale=config.query_pre_attn_scalar**-0.5,
        logit_cap=config.final_logit_softcapping,
        **differences,
    )


def _gpt_bigcode(config: Any) -> Family:
    return Family(
        kv_heads=1 if config.multi_query else config.n_head,
        head_size=config.n_embd // config.n_head,
        inner_size=config.n_inner or 4 * config.n_embd,
        eps=config.layer_norm_epsilon,
        ropes=(),
        norm="layer",
        activation=_ACTIVATIONS.get(config.activation_function),
        gated=False,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        attention_scale=None if config.scale_attn_weights else 1.0,
    )


def _experts_everywhere(config: Any, scale: float = 1.0) -> Experts:
    sizes = config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
    return Experts(frozenset(range(config.num_hidden_layers)), *sizes, True, scale=scale)


def _granite_moe(config: Any) -> Family:
    return _rotary_decoder(
        config,
        experts=_experts_everywhere(config, config.residual_multiplier),
        attention_scale=config.attention_multiplier,
        input_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def _qwen3_moe(config: Any) -> Family:
    step = config.decoder_sparse_step
    layers = frozenset(range(step - 1, config.num_hidden_layers, step)) - {*config.mlp_only_layers}
    sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
    experts = Experts(layers, *sizes, config.norm_topk_prob) if config.num_experts else None
    return _qwen3(config, experts=experts)


def _deepseek_moe(config: Any, scoring: str = "softmax", method: str = "greedy") -> Family:
    family = _rotary_decoder(config, mlp_bias=getattr(config, "mlp_bias", False))
    if not config.n_routed_experts:
        return family
    method, every = getattr(config, "topk_method", method), getattr(config, "moe_layer_freq", 1)
    layers = range(config.first_k_dense_replace, config.num_hidden_layers)
    experts = Experts(
        frozenset(layer for layer in layers if layer % every == 0),
        config.n_routed_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        bool(config.norm_topk_prob),
        shared_size=config.moe_intermediate_size * (config.n_shared_experts or 0),
        scoring=getattr(config, "scoring_func", scoring),
        bias=method == "noaux_tc",
        scale=getattr(config, "routed_scaling_factor", 1.0),
    )
    if method != "greedy":
        experts = replace(experts, groups=config.n_group or 1, top_groups=config.topk_group or 1)
    return replace(family, experts=experts)


def _deepseek_latent(config: Any, *routing: str) -> Family:
    sizes = config.qk_nope_head_dim, config.qk_rope_head_dim
    family = _deepseek_moe(config, *routing)
    rope, sharpening = family.ropes[0], 1.0
    if rope.get("rope_type") == "yarn" and rope["factor"] > 1:
        sharpening += 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])
    return replace(
        family,
        latent=Latent(config.kv_lora_rank, config.q_lora_rank, *sizes, config.v_head_dim),
        head_size=sum(sizes),
        attention_scale=sharpening**2 / math.sqrt(sum(sizes)),
        neox=not getattr(config, "rope_interleave", True),
    )


FAMILIES: dict[str, Callable[[Any], Family]] = {
    "DeepseekForCausalLM": _deepseek_moe,
    "DeepseekV2ForCausalLM": _deepseek_latent,
    "DeepseekV3ForCausalLM": lambda config: _deepseek_latent(config, "sigmoid", "noaux_tc"),
    "GPTBigCodeForCausalLM": _gpt_bigcode,
    "GemmaForCausalLM": _first_gemma,
    "Gemma2ForCausalLM": lambda c: _later_gemma(c, attention_cap=c.attn_logit_softcapping),
    "Gemma3ForCausalLM": lambda config: _later_gemma(config, qk_norm=True),
    "GraniteMoeForCausalLM": _granite_moe,
    "LlamaForCausalLM": lambda config: _rotary_decoder(config, mlp_bias=config.mlp_bias),
    "MistralForCausalLM": _mistral,
    "MixtralForCausalLM": lambda config: _mistral(config, experts=_experts_everywhere(config)),
    "Qwen2ForCausalLM": lambda config: _mistral(config, qkv_bias=True),
    "Qwen3ForCausalLM": _qwen3,
    "Qwen3MoeForCausalLM": _qwen3_moe,
}
