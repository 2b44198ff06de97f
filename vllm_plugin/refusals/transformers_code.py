"""Models that vLLM builds from Transformers' code, and then computes otherwise than that does.

It puts its own attention and experts in, whatever the model's did beside the usual.
"""

from collections.abc import Iterator

from vllm.config import ModelConfig

from vllm_plugin.compat.releases import is_older_than

_BY_MODEL_TYPE = {"doge": "Doge's dynamic attention masks", "llama4_text": "Llama 4's experts"}
_RECURRENT = "hybrid", "linear_attention", "mamba", "conv"  # how such `layer_types` begin
# vLLM 0.34 leaves them out.
_LOGIT_FACTORS = "logits_scaling", "logits_mup_width_multiplier", "output_multiplier"


def _unlike_transformers(model: ModelConfig) -> Iterator[str]:
    config = model.hf_text_config
    settings = vars(config)
    if config.model_type in _BY_MODEL_TYPE:
        yield _BY_MODEL_TYPE[config.model_type]
    if any(str(kind).startswith(_RECURRENT) for kind in getattr(config, "layer_types", None) or ()):
        yield "recurrent layers"
    if not (model.is_moe and settings.get("enable_moe_block", True)):
        return
    for key in "hidden_act", "hidden_activation":
        if str(settings.get(key)).startswith(("gelu", "relu")):
            yield f"experts with {key} {settings[key]}"
    if settings.get("swiglu_limit") and config.model_type != "gpt_oss":
        yield "experts with a swiglu_limit"


def unsupported_on_transformers_code(model: ModelConfig) -> Iterator[tuple[str, str]]:
    if not model.using_transformers_backend():
        return
    way_out = "Serve another model" if model.model_impl == "auto" else "Drop --model-impl"
    for what in _unlike_transformers(model):
        yield f"{what} on Transformers' code", way_out
    if model.runner_type == "generate" and is_older_than("0.35.0"):
        for key in _LOGIT_FACTORS:
            if getattr(model.hf_text_config, key, None) not in (None, 1):
                what = f"{key} on Transformers' code before vLLM 0.35"
                yield what, "Upgrade vLLM, or drop --model-impl if you passed it"
