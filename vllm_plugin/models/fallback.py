"""Where vLLM's model, which takes what the decoder declines, reads a config unlike Transformers."""

from collections.abc import Iterator

from vllm.config import ModelConfig

from vllm_plugin.models.coverage import obstacles
from vllm_plugin.models.families import layer_kinds

_DEEPSEEK_V3 = "DeepseekV3ForCausalLM"
# Transformers' DeepSeek-V3 always routes so, and does not save it. vLLM's defaults are V2's.
_V3_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}


def spell_out_defaults(model_config: ModelConfig) -> None:
    """Add to the config what Transformers takes for granted and vLLM's model does not."""
    if model_config.architectures[0] == _DEEPSEEK_V3:
        for key, value in _V3_ROUTING.items():
            vars(model_config.hf_config).setdefault(key, value)


def unsupported_in_fallback(model_config: ModelConfig) -> Iterator[tuple[str, str]]:
    """Yield each setting that only the decoder heeds, of a model that the decoder declines."""
    if not (reasons := ", ".join(obstacles(model_config))):
        return
    config, architecture = model_config.hf_config, model_config.architectures[0]
    ignored = {
        "a sliding window in only some layers": (
            architecture == "Qwen3ForCausalLM" and len(set(layer_kinds(config))) > 1
        ),
        "rope_interleave: false": (
            architecture == _DEEPSEEK_V3 and not getattr(config, "rope_interleave", True)
        ),
    }
    for setting in filter(ignored.get, ignored):
        what = f"{setting} with {reasons}: vLLM's {architecture} would run, and ignore the former"
        yield what, "Pass --model-impl transformers"
