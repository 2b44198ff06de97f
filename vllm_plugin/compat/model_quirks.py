"""Where vLLM's models read a config unlike Transformers, which would change their answers."""

from collections.abc import Iterator
from typing import Any

from vllm.config import ModelConfig
from vllm.transformers_utils.config import iter_rope_parameters

_DEEPSEEK = ("DeepseekForCausalLM", "DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM")
# Transformers' DeepSeek-V3 always routes so, and does not save it. vLLM's defaults are V2's.
_V3_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_LATENT_EPS = 1e-6  # DeepSeek's two norms inside MLA ignore the config's.


def spell_out_config(model: ModelConfig) -> None:
    """Rewrite a config so that vLLM's model reads in it what Transformers' does."""
    config = model.hf_text_config
    for rope in iter_rope_parameters(config):
        for key in [key for key, value in rope.items() if value is None and key != "factor"]:
            del rope[key]
        if type(rope.get("factor")) is int:  # vLLM would take it for a list.
            rope["factor"] = float(rope["factor"])
    if model.architecture == "DeepseekV3ForCausalLM":
        for key, value in _V3_ROUTING.items():
            vars(config).setdefault(key, value)
    if model.architecture in _DEEPSEEK:
        is_grouped = vars(config).get("topk_method", "greedy") != "greedy"
        for key in "n_group", "topk_group":
            setattr(config, key, (is_grouped and vars(config).get(key)) or 1)
        if not config.n_shared_experts:  # vLLM wants None for none, which the class rejects.
            vars(config)["n_shared_experts"] = None


def correct_model(built: Any, model: ModelConfig) -> None:
    """Set in vLLM's DeepSeek what no config can tell it."""
    if model.architecture not in _DEEPSEEK or model.using_transformers_backend():
        return
    is_neox = model.architecture == _DEEPSEEK[2] and not vars(model.hf_config).get(
        "rope_interleave", True
    )
    for name, module in built.named_modules():
        if name.endswith((".q_a_layernorm", ".kv_a_layernorm")):
            module.variance_epsilon = _LATENT_EPS
        elif is_neox and name.endswith(".rotary_emb"):
            module.is_neox_style = True


def settings_for_transformers(model: ModelConfig) -> Iterator[str]:
    """Yield the settings that vLLM's own class ignores or rejects, and Transformers' code heeds."""
    config, name = model.hf_text_config, model.architecture
    if model.using_transformers_backend() or model.runner_type != "generate":
        return
    is_qwen3 = name in ("Qwen3ForCausalLM", "Qwen3MoeForCausalLM")
    has_windows = len(set(getattr(config, "layer_types", None) or ())) > 1
    if has_windows and name in ("Qwen2ForCausalLM", "Qwen3ForCausalLM"):
        yield "a sliding window in only some layers"
    if is_qwen3 and getattr(config, "attention_bias", False):
        yield "attention_bias"
    if name in ("Qwen3ForCausalLM", "MistralForCausalLM") and config.hidden_act != "silu":
        yield f"the activation {config.hidden_act}"
