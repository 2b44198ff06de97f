"""Architectures that the plugin cannot serve, or not with every setting."""

from collections.abc import Iterator

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.distributed.utils import get_pp_indices
from vllm.platforms import current_platform

from vllm_plugin.compat.config import dynamic_rope_limit, roberta_limit
from vllm_plugin.compat.model_quirks import MROPE_SECTIONS, settings_for_transformers
from vllm_plugin.compat.releases import is_older_than
from vllm_plugin.refusals.ignored import ignored_settings
from vllm_plugin.refusals.recurrent import (
    KIMI_LINEAR,
    MAMBA2_MODELS,
    has_recurrent_layers,
    unsupported_with_mamba2_or_kimi,
)
from vllm_plugin.refusals.transformers_code import unsupported_on_transformers_code

_OTHER_MODEL = "Serve another model"
_BY_SETTING = {  # of the config, which asks for the feature
    "index_topk": "sparse MLA",
    "compress_ratios": "compressed sparse attention",
    "blocksparse_block_size": "block-sparse attention",
    "dual_chunk_attention_config": "dual-chunk attention",
    "zero_expert_num": "routing to zero-computation experts",
}
_BY_ARCHITECTURE = {
    "ErgoForCausalLM": "a norm on each expert's output",
    "FlintForCausalLM": "FlashInfer's attention",
    "InklingForCausalLM": "FlashAttention with a relative position bias",
}
if is_older_than("0.35.0"):  # Later releases have no DBRX.
    _BY_ARCHITECTURE["DbrxForCausalLM"] = "a layout of experts that vLLM cannot load"
_SILU_EXPERTS = (  # vLLM's classes that do not read hidden_act for their experts
    "GraniteMoeForCausalLM",
    "GraniteMoeHybridForCausalLM",
    "GraniteMoeSharedForCausalLM",
    "Llama4ForCausalLM",
    "Llama4ForConditionalGeneration",
    "MixtralForCausalLM",
    "PhiMoEForCausalLM",
    "Qwen3MoeForCausalLM",
)
_DELTA_RULE_MODELS = (
    "Qwen3NextForCausalLM",
    "Qwen3_5ForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
)
_RECURRENT_MODELS = (*_DELTA_RULE_MODELS, *MAMBA2_MODELS, KIMI_LINEAR)
_IMAGE_SPAN_MODELS = (
    "Gemma3ForConditionalGeneration",
    "Gemma4ForConditionalGeneration",
    "Gemma4UnifiedForConditionalGeneration",
)


def _unsupported_rotary_scaling(model: ModelConfig) -> Iterator[tuple[str, str]]:
    config = model.hf_text_config
    kind = (vars(config).get("rope_parameters") or {}).get("rope_type")
    has_mrope = config.model_type in MROPE_SECTIONS and model.is_multimodal_model
    if has_mrope and kind not in ("default", "yarn"):
        yield f"M-RoPE with {kind} rotary scaling", "Use yarn, or no scaling"
    if model.architecture == "GptOssForCausalLM" and kind != "yarn":
        yield f"gpt-oss with the rope_type {kind}", "Use yarn, where a factor of 1 is no scaling"


def unsupported_in_model(model: ModelConfig) -> Iterator[tuple[str, str]]:
    name = model.architecture
    for setting, feature in _BY_SETTING.items():
        if getattr(model.hf_text_config, setting, None):
            yield f"{feature}, which {name} uses", _OTHER_MODEL
    if name in _BY_ARCHITECTURE:
        yield f"{_BY_ARCHITECTURE[name]}, which {name} uses", _OTHER_MODEL
    if name == "HrmTextForCausalLM" and not vars(model.hf_config).get("prefix_lm", True):
        yield f"prefix_lm: false, which vLLM's {name} ignores", _OTHER_MODEL
    activation = str(vars(model.hf_text_config).get("hidden_act"))
    if name in _SILU_EXPERTS and activation.startswith(("gelu", "relu")):
        yield f"experts with hidden_act {activation}, for which vLLM would take SiLU", _OTHER_MODEL
    yield from unsupported_on_transformers_code(model)
    for setting in ignored_settings(model):
        yield f"{setting}, which vLLM's {name} ignores", _OTHER_MODEL
    if name == "Llama4ForConditionalGeneration" and not (
        model.multimodal_config is None or model.multimodal_config.language_model_only
    ):
        yield "Llama 4's images", "Pass --language-model-only"
    if has_recurrent_layers(model) and name not in _RECURRENT_MODELS:
        yield f"state-space or linear-attention layers, which {name} has", _OTHER_MODEL
    if model.is_mm_prefix_lm and name not in _IMAGE_SPAN_MODELS:
        yield f"{name}'s attention in both directions over images", "Pass --language-model-only"
    yield from _unsupported_rotary_scaling(model)
    for setting in settings_for_transformers(model):
        if model.convert_type == "classify":  # On Transformers' code, vLLM cannot load its head.
            yield f"{setting} in a classifier made of {name}", _OTHER_MODEL
        elif model.model_impl != "auto":
            yield f"{setting} in vLLM's own {name}", "Drop --model-impl"
    if (limit := dynamic_rope_limit(model)) and model.max_model_len > limit:
        what = f"dynamic rotary scaling beyond {limit} tokens in {name}"
        yield what, f"Pass --max-model-len {limit}"
    if (limit := roberta_limit(model)) and model.max_model_len > limit:
        yield f"more than the {limit} positions of {name}", f"Pass --max-model-len {limit}"


def _steps_below_gemma3s_image(config: VllmConfig) -> Iterator[tuple[str, str]]:
    """Its request would wait for ever, since vLLM's own check leaves out the marks around it."""
    least = config.model_config.hf_config.mm_tokens_per_image + 4
    if config.scheduler_config.max_num_batched_tokens < least:
        what = f"steps of fewer than the {least} tokens of Gemma 3's image"
        yield what, f"Pass --max-num-batched-tokens {least} or more"


def _steps_below_a_whole_prompt(config: VllmConfig) -> Iterator[tuple[str, str]]:
    """A longer prompt would wait for ever. From 0.36 on, vLLM raises the budget by itself."""
    longest = config.model_config.max_model_len
    if config.scheduler_config.max_num_batched_tokens < longest:
        what = "steps shorter than --max-model-len with HRM-Text, whose prompts are never cut"
        yield what, f"Pass --max-num-batched-tokens {longest}"


def _pruning_of_cut_videos(config: VllmConfig) -> Iterator[tuple[str, str]]:
    """vLLM gives a pruned video wrong positions if a chunk or a prefix hit ends inside it."""
    media = config.model_config.multimodal_config
    cuts = (
        config.scheduler_config.enable_chunked_prefill or config.cache_config.enable_prefix_caching
    )
    if media and media.is_multimodal_pruning_enabled() and cuts:
        what = "--video-pruning-rate with chunked prefill or prefix caching"
        yield what, "Drop it, or pass --no-enable-chunked-prefill --no-enable-prefix-caching"


def _stages_that_cut_a_shared_cache(config: VllmConfig) -> Iterator[tuple[str, str]]:
    """A Gemma's last layers read the cache of the last earlier layer of their type."""
    text, stages = config.model_config.hf_text_config, config.parallel_config.pipeline_parallel_size
    kinds, shared = text.layer_types, text.num_kv_shared_layers
    owners = {kind: index for index, kind in enumerate(kinds[:-shared])}
    first, _ = get_pp_indices(len(kinds), stages - 1, stages)
    if any(owners.get(kind, first) < first for kind in kinds[-shared:]):
        what = "pipeline stages that part layers which share a KV cache"
        yield what, "Pass --tensor-parallel-size instead"


def unsupported_with_model(config: VllmConfig) -> Iterator[tuple[str, str]]:
    model, speculation = config.model_config, config.speculative_config
    text, ranks = vars(model.hf_text_config), config.parallel_config.tensor_parallel_size
    if ranks > 1 and any(text.get("activation_sparsity_pattern") or ()):
        what = "--tensor-parallel-size with sparse activations, whose cut-off needs a whole row"
        yield what, "Pass --data-parallel-size instead"
    if model.enable_prompt_embeds and text.get("hidden_size_per_layer_input"):
        what = "--enable-prompt-embeds with per-layer embeddings, which need token ids"
        yield what, "Drop the flag"
    chunk, block = model.attention_chunk_size, config.cache_config.block_size
    if chunk and chunk % block:
        what = f"attention in chunks of {chunk} tokens with --block-size {block}"
        yield what, _OTHER_MODEL if chunk % 16 else "Pass --block-size 16"
    if model.architecture == "Gemma3ForConditionalGeneration" and model.supports_multimodal_inputs:
        yield from _steps_below_gemma3s_image(config)
    if model.architecture == "HrmTextForCausalLM":
        yield from _steps_below_a_whole_prompt(config)
    if config.parallel_config.pipeline_parallel_size > 1 and text.get("num_kv_shared_layers"):
        yield from _stages_that_cut_a_shared_cache(config)
    if model.uses_mrope:
        yield from _pruning_of_cut_videos(config)
    if not has_recurrent_layers(model):
        return
    yield from unsupported_with_mamba2_or_kimi(config)
    if (heads := text.get("linear_num_key_heads") or ranks) % ranks:
        what = f"linear attention's {heads} key heads on {ranks} ranks"
        yield what, "Pass a --tensor-parallel-size that divides them"
    if model.is_hybrid and config.scheduler_config.disable_hybrid_kv_cache_manager:
        yield "--disable-hybrid-kv-cache-manager with recurrent layers", "Drop the flag"
    is_fp32_on_gpu = model.dtype == torch.float32 and current_platform.device_type != "cpu"
    if is_fp32_on_gpu and model.architecture not in _DELTA_RULE_MODELS:
        device = "a GPU" if current_platform.device_type == "cuda" else current_platform.device_type
        yield f"{model.architecture} in float32 on {device}", "Pass --dtype bfloat16"
    if config.lora_config is not None and model.architecture not in _DELTA_RULE_MODELS:
        what = "--enable-lora with Kimi's linear attention or state-space layers"
        yield what, "Merge the adapter into the weights"
    if speculation and speculation.method not in ("ngram", "ngram_gpu", "mtp", "dflash"):
        what = f"speculation by {speculation.method} with linear attention"
        yield what, "Pass ngram, mtp or dflash"
