"""Engine settings that the plugin cannot serve. Each is refused before any weight is loaded.

What only a layer can tell, such as its kind of attention, the attention backend refuses.
"""

from collections.abc import Iterator
from typing import NoReturn

import torch
from vllm import envs
from vllm.config import CompilationMode, ModelConfig, VllmConfig

from vllm_plugin.errors import USE_STOCK, UnsupportedError
from vllm_plugin.host.config import FP8_CACHES, uses_old_model_runner
from vllm_plugin.models.coverage import describe

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_DRAFTERS = ("ngram", "ngram_gpu", "eagle3", "mtp")
_OTHER_MODEL = "Serve another model"
_SPARSE_ATTENTION = {  # by the config's setting that asks for it
    "index_topk": "sparse MLA",
    "compress_ratios": "compressed sparse attention",
    "blocksparse_block_size": "block-sparse attention",
    "dual_chunk_attention_config": "dual-chunk attention",
}


def _refuse(what: str, way_out: str) -> NoReturn:
    raise UnsupportedError(
        f"vllm-triton-platform does not support {what}. {way_out}, or {USE_STOCK}."
    )


def refuse_dtype(dtype: torch.dtype) -> None:
    if dtype not in _DTYPES:
        _refuse(f"the dtype {dtype}", "Pass --dtype bfloat16, float16 or float32")


def refuse_quantization(method: str) -> NoReturn:
    _refuse(f"{method} quantisation", "Serve an unquantised checkpoint without --quantization")


def refuse_unsupported(config: VllmConfig, *, on_gpu: bool) -> None:
    if config.model_config is None:
        return
    refuse_dtype(config.model_config.dtype)
    for what, way_out in (
        *_unsupported_in_model(config.model_config),
        *_unsupported_in_attention(config),
        *_unsupported_in_engine(config, on_gpu),
        *_unsupported_in_lora(config),
        *_unsupported_in_speculation(config),
    ):
        _refuse(what, way_out)


def _unsupported_in_model(model: ModelConfig) -> Iterator[tuple[str, str]]:
    name = model.architecture
    for setting, feature in _SPARSE_ATTENTION.items():
        if getattr(model.hf_text_config, setting, None):
            yield f"{feature}, which {name} uses", _OTHER_MODEL
    if model.is_hybrid or model.is_attention_free:
        yield f"state-space or linear-attention layers, which {name} has", _OTHER_MODEL
    if model.is_mm_prefix_lm:
        yield f"{name}'s attention in both directions over images", "Pass --language-model-only"


def _unsupported_in_attention(config: VllmConfig) -> Iterator[tuple[str, str]]:
    attention, cache = config.attention_config, config.cache_config
    for backend in attention.backend, *attention.backend_per_kind.values():
        if backend is not None and backend.name != "CUSTOM":
            yield f"--attention-backend {backend.name}", "Drop the flag to use the plugin's own"
    if attention.mla_prefill_backend is not None:
        yield "mla_prefill_backend in --attention-config", "Drop it to use the plugin's own"
    own_dtype = str(config.model_config.dtype).removeprefix("torch.")
    if cache.cache_dtype not in ("auto", own_dtype, *FP8_CACHES):
        yield f"--kv-cache-dtype {cache.cache_dtype}", "Pass --kv-cache-dtype auto or fp8"
    if cache.block_size % 16:
        yield f"--block-size {cache.block_size}", "Pass a multiple of 16"
    if envs.VLLM_BATCH_INVARIANT:
        yield "VLLM_BATCH_INVARIANT=1", "Unset it"


def _unsupported_in_engine(config: VllmConfig, on_gpu: bool) -> Iterator[tuple[str, str]]:
    parallel, offload = config.parallel_config, config.offload_config
    flags = {
        "--kv-transfer-config": config.kv_transfer_config is not None,
        "--kv-offloading-size": config.cache_config.kv_offloading_size is not None,
        "--cpu-offload-gb": offload.uva.cpu_offload_gb > 0,
        "--offload-group-size": offload.prefetch.offload_group_size > 0,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--data-parallel-size": parallel.data_parallel_size > 1,
        "--enable-eplb": parallel.enable_eplb,
        "--moe-backend": config.kernel_config.moe_backend not in ("auto", "triton"),
        "--enable-dbo": parallel.use_ubatching,
        "--tensor-parallel-size on GPUs": on_gpu and parallel.tensor_parallel_size > 1,
        "--pipeline-parallel-size on GPUs": on_gpu and parallel.pipeline_parallel_size > 1,
    }
    yield from ((flag, "Drop the flag") for flag, is_set in flags.items() if is_set)
    if uses_old_model_runner(config):
        yield "vLLM's Model Runner V1", "Unset VLLM_USE_V2_MODEL_RUNNER"
    if config.compilation_config.mode not in (None, CompilationMode.NONE):
        yield "torch.compile", "Drop `mode` from --compilation-config (CUDA graphs stay on)"


def _unsupported_in_lora(config: VllmConfig) -> Iterator[tuple[str, str]]:
    model = config.model_config
    if config.lora_config is None:
        return
    if model.is_moe or model.use_mla:
        yield "--enable-lora on a model with experts or MLA", "Merge the adapter into the weights"
    if model.dtype == torch.float32:
        yield "--enable-lora in float32", "Pass --dtype bfloat16 or float16"
    if (family := describe(model)) and not family.gated:  # its adapters name other modules
        yield f"--enable-lora on its own {model.architecture}", "Pass --model-impl transformers"


def _unsupported_in_speculation(config: VllmConfig) -> Iterator[tuple[str, str]]:
    if (speculation := config.speculative_config) and speculation.method not in _DRAFTERS:
        yield f"speculation by {speculation.method}", f"Pass one of {', '.join(_DRAFTERS)}"
