"""vLLM settings that it chooses well only for its built-in platforms."""

import copy
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

FP8_CACHES = ("fp8", "fp8_e4m3")  # --kv-cache-dtype's names for e4m3


def ask_for_breakable_graphs() -> None:
    """Get piecewise CUDA graphs by breaking the capture at attention, not from a compiler.

    vLLM decides this before it consults the platform, and only listens to the variable.
    """
    os.environ.setdefault("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")


def hide_optional_extensions() -> None:
    """Fail the import of sparse MLA's compiled top-k, which vLLM tries for any model with MLA."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("vllm._deepselect_C", None)


def run_without_torch_compile(config: "VllmConfig") -> None:
    from vllm.config import CompilationMode

    config.compilation_config.mode = CompilationMode.NONE


def size_cache_from_measured_memory(config: "VllmConfig") -> None:
    """Opt in to the extensible KV cache, which takes what is free after graphs are captured.

    It needs only the driver's virtual-memory calls, but vLLM offers it to CUDA and ROCm by name.
    Without it the default is 92% of the card, and the cache is smaller than stock's.
    """
    cache = config.cache_config
    if cache._extensible_kv_cache_resolved:
        return
    sized_by_hand = (cache.kv_cache_memory_bytes, cache.num_gpu_blocks_override) != (None, None)
    if cache.enable_extensible_kv_cache is not False and not sized_by_hand:
        cache.enable_extensible_kv_cache = True
        cache._extensible_kv_cache_resolved = True


def with_final_block_size(config: "VllmConfig") -> "VllmConfig":
    """Return a copy with the block size that vLLM gives a hybrid model only after loading it."""
    from vllm.platforms import current_platform

    config = copy.copy(config)
    config.cache_config = copy.copy(config.cache_config)
    current_platform.update_block_size_for_backend(config)
    return config


def keep_images_in_one_chunk(config: "VllmConfig") -> None:
    """Forbid chunking inside an image whose tokens attend to one another in both directions.

    vLLM fits only --max-num-batched-tokens to such an image. Under a lower limit its request would
    wait for ever, and a request can choose its images' size.
    """
    model, scheduler = config.model_config, config.scheduler_config
    if model is None or not model.is_mm_prefix_lm:
        return
    scheduler.disable_chunked_mm_input = True
    if model.supports_multimodal_inputs:
        scheduler.long_prefill_token_threshold = 0
        if scheduler.max_num_scheduled_tokens:
            scheduler.max_num_scheduled_tokens = scheduler.max_num_batched_tokens


def dynamic_rope_limit(model: "ModelConfig") -> int | None:
    """Return the last length that vLLM's table for dynamic NTK scaling is right for, if it has one.

    Beyond that, each length has frequencies of its own. Transformers' code keeps no table.
    """
    from vllm.transformers_utils.config import iter_rope_parameters

    config = model.hf_text_config
    ropes = iter_rope_parameters(config)
    is_dynamic = any(rope["rope_type"] == "dynamic" and "alpha" not in rope for rope in ropes)
    if not is_dynamic or model.runner_type != "generate" or model.using_transformers_backend():
        return None
    return int(config.max_position_embeddings)


def roberta_limit(model: "ModelConfig") -> int | None:
    """Return how many positions a RoBERTa has. Its table's first rows are for padding."""
    config = model.hf_text_config
    is_learned = getattr(config, "position_embedding_type", "absolute") == "absolute"
    if config.model_type not in ("roberta", "xlm-roberta", "camembert") or not is_learned:
        return None
    return int(config.max_position_embeddings - config.pad_token_id - 1)


def limit_default_length(config: "VllmConfig") -> None:
    """Lower the default length where vLLM derives a greater one than the model's table has."""
    model = config.model_config
    if model is not None and model.original_max_model_len in (None, -1):
        limit = dynamic_rope_limit(model) or roberta_limit(model) or sys.maxsize
        model.max_model_len = min(model.max_model_len, limit)
