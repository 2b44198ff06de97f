"""Which models run on the decoder, and how each family differs from the others."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm import ModelRegistry
from vllm.config import ModelConfig


@dataclass(frozen=True)
class Family:
    """The defaults are a pre-norm decoder with RMSNorm, a gated MLP and rotary positions."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    windows: tuple[int | None, ...] = ()  # one for each layer, or none at all


def _windows(config: Any) -> tuple[int | None, ...]:
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


FAMILIES: dict[str, Callable[[Any], Family]] = {
    "LlamaForCausalLM": lambda config: Family(
        qkv_bias=config.attention_bias, output_bias=config.attention_bias, mlp_bias=config.mlp_bias
    ),
    "MistralForCausalLM": lambda config: Family(windows=_windows(config)),
    "Qwen2ForCausalLM": lambda config: Family(qkv_bias=True, windows=_windows(config)),
    "Qwen3ForCausalLM": lambda config: Family(
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=True,
        windows=_windows(config),
    ),
}

# Kinds of rotary embedding that are one fixed table.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# Settings that derived models add under a family's name, and that the decoder does not implement.
_OTHER_FEATURES = (
    "ada_rms_norm_t_cond",
    "attention_chunk_size",
    "bias",
    "dual_chunk_attention_config",
    "llama_4_scaling",
    "logit_scale",
    "qk_norm",
    "qkv_bias",
)


def _is_covered(config: Any) -> bool:
    rope = getattr(config, "rope_parameters", None) or {}
    layer_kinds = set(getattr(config, "layer_types", None) or ())
    return (
        config.hidden_act == "silu"
        and getattr(config, "is_causal", True)
        and rope.get("rope_type") in _ROPE_TYPES
        and not {"mrope_section", "use_fope"} & rope.keys()
        and layer_kinds <= {"full_attention", "sliding_attention"}
        and all(getattr(config, name, None) is None for name in _OTHER_FEATURES)
    )


def _user_chose_the_code(model_config: ModelConfig) -> bool:
    """By a flag, by trusting the checkpoint's own, or by another plugin's registration."""
    registered = ModelRegistry.models[model_config.architectures[0]]
    return (
        model_config.model_impl not in ("auto", "vllm")
        or (model_config.trust_remote_code and hasattr(model_config.hf_config, "auto_map"))
        or not getattr(registered, "module_name", "").startswith("vllm.")
    )


def describe(model_config: ModelConfig) -> Family | None:
    """None sends the model the other way: vLLM's implementation, with our layers in it."""
    config = model_config.hf_config
    family = FAMILIES.get(model_config.architectures[0])
    if family is None or model_config.runner_type != "generate":
        return None
    if _user_chose_the_code(model_config) or not _is_covered(config):
        return None
    return family(config)
