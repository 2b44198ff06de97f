"""Changes to models that vLLM has built, where no config could make them equal Transformers'."""

import copy
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from vllm.config import ModelConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding

from vllm_plugin.compat import dflash
from vllm_plugin.compat.encoders import adopt_encoders
from vllm_plugin.compat.model_quirks import DEEPSEEK

_MLA_MODELS = (*DEEPSEEK, "Glm4MoeLiteForCausalLM", "KimiLinearForCausalLM", "MiniCPM3ForCausalLM")
_LATENT_EPS = 1e-6  # The two norms inside MLA ignore the config's.
_ROUTING_BIAS = "e_score_correction_bias"


def _named(built: Any, *names: str) -> list[Any]:
    return [module for name, module in built.named_modules() if name.rpartition(".")[2] in names]


def _correct_mla(built: Any, model: ModelConfig) -> None:
    for norm in _named(built, "q_a_layernorm", "kv_a_layernorm"):
        norm.variance_epsilon = _LATENT_EPS
    is_interleaved = vars(model.hf_config).get("rope_interleave", True)
    if not is_interleaved and model.architecture in (
        "DeepseekV3ForCausalLM",
        "Glm4MoeLiteForCausalLM",
    ):
        for rotary in _named(built, "rotary_emb"):
            rotary.is_neox_style = True


def _correct_mrope_yarn(built: Any, model: ModelConfig) -> None:
    """Where vLLM lengthens M-RoPE's table for videos, it takes that for YaRN's original length."""
    settings = vars(model.hf_text_config).get("rope_parameters") or {}
    length = settings.get("original_max_position_embeddings")
    for rope in built.modules() if length else ():
        if isinstance(rope, MRotaryEmbedding) and rope.scaling_factor is not None:
            original = copy.copy(rope)
            original.max_position_embeddings = length
            rope._compute_inv_freq = original._compute_inv_freq
            rope.cos_sin_cache.copy_(rope._compute_cos_sin_cache()[: len(rope.cos_sin_cache)])


def _correct_apertus(built: Any, model: ModelConfig) -> None:
    """vLLM keeps xIELU's parameters in bfloat16, whatever the model's dtype."""
    if model.dtype == torch.float32:
        for activation in _named(built, "act_fn"):
            activation.float()


def _correct_bloom(built: Any, model: ModelConfig) -> None:
    """BLOOM's GELU is the tanh approximation, and vLLM takes the exact one."""
    for mlp in _named(built, "mlp"):
        mlp.gelu_impl = nn.GELU(approximate="tanh")


def _correct_gemma3n(built: Any, model: ModelConfig) -> None:
    """Only vLLM's multimodal Gemma 3n looks up each layer's own embedding of a token."""
    config, decoder = model.hf_text_config, built.model.self_decoder
    forward = decoder.forward

    def with_embeddings(*, input_ids: torch.Tensor, **inputs: Any) -> Any:
        embeddings = decoder.get_per_layer_input_embeddings(input_ids)
        inputs["per_layer_inputs"] = embeddings.unflatten(-1, (config.num_hidden_layers, -1))
        return forward(input_ids=input_ids, **inputs)

    decoder.forward = with_embeddings
    # vLLM does not divide this norm's input by the root of the hidden size.
    decoder.per_layer_projection_norm.variance_epsilon *= config.hidden_size


def _correct_gemma2(built: Any, model: ModelConfig) -> None:
    """vLLM's class has no head, and rejects the copy of the embedding that a fine-tune may hold."""
    load_weights = built.load_weights
    built.load_weights = lambda weights: load_weights(
        (name, weight) for name, weight in weights if name != "lm_head.weight"
    )


def _correct_gpt_oss(built: Any, model: ModelConfig) -> None:
    """vLLM's norms ignore the config's epsilon."""
    _tie_head(built, model)
    for norm in _named(built, "input_layernorm", "post_attention_layernorm", "norm"):
        norm.variance_epsilon = model.hf_config.rms_norm_eps


def _correct_kimi_linear(built: Any, model: ModelConfig) -> None:
    """Route in fp32, heed the epsilon after linear attention, and load a dense MLP by either name.

    Transformers saves that MLP under the name of a mixture of experts.
    """
    load_weights, dense = built.load_weights, re.compile(r"block_sparse_moe(?=\.\w+_proj\.)")
    built.load_weights = lambda weights: load_weights(
        (dense.sub("mlp", name), weight) for name, weight in weights
    )
    for norm in _named(built, "o_norm"):
        norm.eps = model.hf_config.rms_norm_eps
    for router in _named(built, "gate"):
        router.float()


def _tie_head(built: Any, model: ModelConfig) -> None:
    """vLLM's DeepSeek, gpt-oss and Qwen3-Next do not read tie_word_embeddings."""
    if model.hf_config.tie_word_embeddings and get_pp_group().world_size == 1:
        (embedding,) = _named(built, "embed_tokens", "embedding")
        built.lm_head.tie_weights(embedding)


def _list_packed_projections(built: Any) -> None:
    """Let LoRA wrap a QKV projection that is one matrix on disk, as Phi-3's is.

    Otherwise vLLM accepts an adapter for it, and leaves that out.
    """
    for name, module in built.named_modules():
        if type(module) is QKVParallelLinear:
            leaf = name.rpartition(".")[2]
            built.packed_modules_mapping.setdefault(leaf, [leaf])


def _load_with_routing_bias(
    experts: Any, weights: Iterable[tuple[str, torch.Tensor]]
) -> Iterator[str]:
    for name, weight in weights:
        if name == _ROUTING_BIAS:
            experts.routed_experts.e_score_correction_bias.data.copy_(weight)
            yield f"router.{name}"
        else:
            yield from type(experts).load_weights(experts, [(name, weight)])


def _correct_laguna(built: Any, model: ModelConfig) -> None:
    """Its checkpoints keep the routing bias among the experts, whose loader drops it."""
    for experts in _named(built, "experts"):
        experts.load_weights = functools.partial(_load_with_routing_bias, experts)


def _with_a_residual(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    output["residual"] = torch.zeros_like(output["hidden_states"])
    return output


def _correct_minicpm_stages(built: Any) -> None:
    """A stage hands on None for a residual that the next one waits for, and then does not read."""
    for module in built.modules():
        if type(module).__name__ in ("MiniCPMModel", "MiniCPM3Model"):
            module.forward = functools.partial(_with_a_residual, module.forward)


def _correct_minimax_m2(built: Any, model: ModelConfig) -> None:
    """A reload by layer reads each loader's name, which those of its norms lack."""
    for norm in _named(built, "q_norm", "k_norm"):
        loader = norm.weight.weight_loader
        if isinstance(loader, functools.partial):
            vars(loader)["__name__"] = loader.func.__name__


def _correct_phimoe(built: Any, model: ModelConfig) -> None:
    """vLLM loads the head's bias and does not add it."""

    def compute_logits(hidden_states: torch.Tensor) -> Any:
        return built.logits_processor(built.lm_head, hidden_states, built.lm_head.bias)

    built.compute_logits = compute_logits


def _correct_qwen3_vl_moe(built: Any, model: ModelConfig) -> None:
    """vLLM reads stacked experts as Qwen publishes them, and Transformers saves them transposed.

    Like Transformers, this tells which by the shape, and takes a square one for Transformers' own.
    FP8 stacks are only ever published.
    """
    load_weights, config = built.load_weights, model.hf_text_config
    hidden, inner = config.hidden_size, config.moe_intermediate_size
    as_saved = {"gate_up_proj": (2 * inner, hidden), "down_proj": (hidden, inner)}

    def as_published(name: str, weight: torch.Tensor) -> tuple[str, torch.Tensor]:
        is_saved = weight.shape[1:] == as_saved.get(name.rpartition(".experts.")[2])
        return name, weight.mT if is_saved and weight.element_size() > 1 else weight

    built.load_weights = lambda weights: load_weights(itertools.starmap(as_published, weights))


# Each is for the class of that name, and not for its drafter.
_CORRECTIONS: dict[str, Callable[[Any, ModelConfig], None]] = {
    "ApertusForCausalLM": _correct_apertus,
    "BloomForCausalLM": _correct_bloom,
    **dict.fromkeys(DEEPSEEK, _tie_head),
    "Gemma2ForCausalLM": _correct_gemma2,
    "Gemma3nForCausalLM": _correct_gemma3n,
    "GptOssForCausalLM": _correct_gpt_oss,
    "KimiLinearForCausalLM": _correct_kimi_linear,
    "LagunaForCausalLM": _correct_laguna,
    "MiniMaxM2ForCausalLM": _correct_minimax_m2,
    "PhiMoEForCausalLM": _correct_phimoe,
    "Qwen3NextForCausalLM": _tie_head,
    "Qwen3VLMoeForConditionalGeneration": _correct_qwen3_vl_moe,
}


def correct_model(built: Any, model: ModelConfig) -> None:
    """Set in vLLM's own model, or in its drafter, what no config can tell it."""
    if type(built).__name__ == "DFlashQwen3ForCausalLM":
        dflash.use_own_layers(built)
        return
    if model.using_transformers_backend():
        if type(built).__name__.startswith("Transformers"):  # A drafter may be vLLM's own.
            _list_packed_projections(built)
        return
    adopt_encoders(built)
    _correct_mrope_yarn(built, model)
    if not get_pp_group().is_last_rank:
        _correct_minicpm_stages(built)
    name = model.architecture
    if name in _MLA_MODELS:
        _correct_mla(built, model)
    if name in _CORRECTIONS and name in (kind.__name__ for kind in type(built).__mro__):
        _CORRECTIONS[name](built, model)
