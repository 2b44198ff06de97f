"""Which models run on the decoder."""

from collections.abc import Iterator

import torch
from vllm import ModelRegistry
from vllm.config import ModelConfig

from vllm_plugin.models.config_keys import unknown_keys, unknown_rope_keys
from vllm_plugin.models.description import Family
from vllm_plugin.models.families import FAMILIES, layer_kinds
from vllm_plugin.models.quantisation import decoder_takes_quantisation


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


def _lacking_features(model_config: ModelConfig, family: Family) -> Iterator[str]:
    config, experts = model_config.hf_config, family.experts
    for rope in family.ropes:
        yield from (f"{key} in rope_parameters" for key in unknown_rope_keys(rope))
    is_deepseek = model_config.architectures[0].startswith("Deepseek")
    features = {
        "its activation": family.activation in ((None,) if family.gated else (None, "silu")),
        "its layer_types": set(layer_kinds(config)) - {"full_attention", "sliding_attention"},
        "MLA without its cache": (family.latent is not None) != model_config.use_mla,
        # vLLM's model divides the residual by that, which keeps it inside float16's range.
        "routed_scaling_factor in float16": (
            is_deepseek and experts and experts.scale != 1 and model_config.dtype == torch.float16
        ),
        "its topk_method": (
            model_config.architectures[0] == "DeepseekV3ForCausalLM"
            and experts
            and not experts.bias
        ),
    }
    yield from (feature for feature, is_asked_for in features.items() if is_asked_for)


def _is_a_candidate(model_config: ModelConfig) -> bool:
    return (
        next(iter(model_config.architectures), "") in FAMILIES
        and model_config.runner_type == "generate"
        and not _user_chose_the_code(model_config)
    )


def obstacles(model_config: ModelConfig) -> list[str]:
    """List what keeps a model of one of the decoder's families off it."""
    if not _is_a_candidate(model_config):
        return []
    config, architecture = model_config.hf_config, model_config.architectures[0]
    if keys := list(unknown_keys(architecture, config)):
        return [f"{key} in its config" for key in keys]
    if not decoder_takes_quantisation(model_config):
        return ["its quantised layers"]
    return list(dict.fromkeys(_lacking_features(model_config, FAMILIES[architecture](config))))


def describe(model_config: ModelConfig) -> Family | None:
    """None sends the model the other way: vLLM's implementation, with our layers in it."""
    if not _is_a_candidate(model_config) or obstacles(model_config):
        return None
    return FAMILIES[model_config.architectures[0]](model_config.hf_config)
