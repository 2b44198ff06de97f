"""Settings of attention and its cache that the plugin cannot serve."""

from collections.abc import Iterator

from vllm import envs
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_plugin.compat.config import FP8_CACHES
from vllm_plugin.refusals.recurrent import has_recurrent_layers


def unsupported_in_attention(config: VllmConfig) -> Iterator[tuple[str, str]]:
    attention, cache = config.attention_config, config.cache_config
    for backend in attention.backend, *attention.backend_per_kind.values():
        if backend is not None and backend.name != "CUSTOM":
            yield f"--attention-backend {backend.name}", "Drop the flag to use the plugin's own"
    if attention.mla_prefill_backend is not None:
        yield "mla_prefill_backend in --attention-config", "Drop it to use the plugin's own"
    own_dtype = str(config.model_config.dtype).removeprefix("torch.")
    if cache.cache_dtype == "nvfp4":  # With `auto`, a checkpoint may have asked for it.
        what = "--kv-cache-dtype nvfp4, or a checkpoint's NVFP4 KV cache"
        yield what, f"Pass --kv-cache-dtype fp8 or {own_dtype}"
    elif cache.cache_dtype not in ("auto", own_dtype, *FP8_CACHES):
        yield f"--kv-cache-dtype {cache.cache_dtype}", "Pass --kv-cache-dtype auto or fp8"
    if cache.block_size % 16:
        yield f"--block-size {cache.block_size}", "Pass a multiple of 16"
    if envs.VLLM_BATCH_INVARIANT:
        for what in _what_varies_with_the_batch(config):
            yield f"VLLM_BATCH_INVARIANT=1 with {what}", "Unset it"


def _what_varies_with_the_batch(config: VllmConfig) -> Iterator[str]:
    """Yield the features whose matmuls or sums are not the plugin's batch-invariant ones."""
    model, parallel = config.model_config, config.parallel_config
    obstacles = {
        "MLA": model.use_mla,
        "recurrent layers": has_recurrent_layers(model),
        "LoRA": config.lora_config is not None,
        "ops on their torch references": current_platform.target().torch_ops,
        "a head of another dtype": model.head_dtype != model.dtype,
        "more than two tensor-parallel ranks": parallel.tensor_parallel_size > 2,
        "experts over data-parallel ranks": model.is_moe and parallel.data_parallel_size > 1,
    }
    return (what for what, is_there in obstacles.items() if is_there)
