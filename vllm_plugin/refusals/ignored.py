"""Settings of a config that change Transformers' answers, and that vLLM's own model ignores."""

from collections.abc import Iterator
from typing import Any

from vllm.config import ModelConfig

_GPT_OSS_SWIGLU = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}


def _has_other_layer_types(config: Any, is_local: list[bool]) -> bool:
    pairs = zip(config.layer_types, is_local, strict=False)
    return any((kind != "full_attention") != local for kind, local in pairs)


def _ignored_in_gpt_oss(config: Any, max_model_len: int) -> Iterator[str]:
    for setting, fixed in _GPT_OSS_SWIGLU.items():
        if vars(config).get(setting, fixed) != fixed:
            yield f"a {setting} other than {fixed}"
    is_even = [layer % 2 == 0 for layer in range(config.num_hidden_layers)]
    has_window = 0 < (config.sliding_window or 0) < max_model_len
    if has_window and _has_other_layer_types(config, is_even):
        yield "layer_types other than sliding and full attention in turn"
    for setting in "attention_factor", "mscale_all_dim":
        if config.rope_parameters.get(setting):
            yield f"the rotary embedding's {setting}"


def _ignored_in_llama4(config: Any, max_model_len: int) -> Iterator[str]:
    has_chunks = 0 < (config.attention_chunk_size or 0) < max_model_len
    if has_chunks and _has_other_layer_types(config, [*map(bool, config.no_rope_layers)]):
        yield "layer_types that do not follow no_rope_layers"


def _ignored_in_gemma4(config: Any) -> Iterator[str]:
    settings = vars(config)
    if settings.get("use_bidirectional_attention") == "all":
        yield "use_bidirectional_attention: all"
    is_fixed = settings.get("enable_moe_block") or settings.get("hidden_size_per_layer_input")
    if is_fixed and config.hidden_activation != "gelu_pytorch_tanh":
        yield f"hidden_activation {config.hidden_activation} in experts or per-layer embeddings"


def ignored_settings(model: ModelConfig) -> Iterator[str]:
    """Name those that the model has. A window as long as the context changes nothing."""
    config, name = model.hf_text_config, model.architecture
    if name == "GptOssForCausalLM":
        yield from _ignored_in_gpt_oss(config, model.max_model_len)
    elif model.using_transformers_backend():
        return
    elif config.model_type == "llama4_text":
        yield from _ignored_in_llama4(config, model.max_model_len)
    elif name.startswith("Gemma4"):
        yield from _ignored_in_gemma4(config)
    elif config.model_type == "gemma3_text" and model.runner_type == "generate":
        yield from ["use_bidirectional_attention"] * bool(config.use_bidirectional_attention)
