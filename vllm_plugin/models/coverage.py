"""Which models run on the decoder."""

from typing import Any

from vllm import ModelRegistry
from vllm.config import ModelConfig

from vllm_plugin.models.description import Family
from vllm_plugin.models.families import FAMILIES, layer_kinds
from vllm_plugin.models.quantisation import decoder_takes_quantisation

# Kinds of rotary embedding that are one fixed table.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# Settings that derived models add under a family's name, and that the decoder does not implement.
_OTHER_FEATURES = (
    "ada_rms_norm_t_cond",
    "attention_chunk_size",
    "bias",
    "dual_chunk_attention_config",
    "index_topk",
    "llama_4_scaling",
    "logit_scale",
    "qk_norm",
    "qkv_bias",
)


def _is_covered(config: Any, family: Family) -> bool:
    return (
        family.activation is not None
        and (family.gated or family.activation != "silu")
        and getattr(config, "is_causal", True)
        and not getattr(config, "use_bidirectional_attention", False)
        and all(rope.get("rope_type") in _ROPE_TYPES for rope in family.ropes)
        and not any({"mrope_section", "use_fope"} & rope.keys() for rope in family.ropes)
        and set(layer_kinds(config)) <= {"full_attention", "sliding_attention"}
        and all(getattr(config, name, None) is None for name in _OTHER_FEATURES)
        and not (family.latent and (family.qkv_bias or family.mlp_bias))
    )


def _user_chose_the_code(model_config: ModelConfig) -> bool:
    """By a flag, by another plugin's registration, or by trusting the checkpoint's own.

    vLLM runs a checkpoint's code only where it would otherwise run Transformers'.
    """
    module = getattr(ModelRegistry.models[model_config.architectures[0]], "module_name", "")
    trusted = model_config.trust_remote_code and hasattr(model_config.hf_config, "auto_map")
    return (
        model_config.model_impl not in ("auto", "vllm")
        or model_config.architectures[0] in model_config.model_class_overrides
        or not module.startswith("vllm.")
        or (trusted and module.endswith(".transformers"))
    )


def describe(model_config: ModelConfig) -> Family | None:
    """None sends the model the other way: vLLM's implementation, with our layers in it."""
    config = model_config.hf_config
    read = FAMILIES.get(next(iter(model_config.architectures), ""))
    if read is None or model_config.runner_type != "generate" or _user_chose_the_code(model_config):
        return None
    if not decoder_takes_quantisation(model_config):
        return None
    family = read(config)
    same_cache = (family.latent is not None) == model_config.use_mla
    return family if same_cache and _is_covered(config, family) else None
