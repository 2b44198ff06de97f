"""Engine features that the plugin cannot serve."""

from collections.abc import Iterator

import torch
from vllm.config import CompilationMode, VllmConfig

from vllm_plugin.host.config import uses_old_model_runner
from vllm_plugin.models.coverage import describe

_DRAFTERS = ("ngram", "ngram_gpu", "eagle3", "mtp")


def unsupported_in_engine(config: VllmConfig, on_gpu: bool) -> Iterator[tuple[str, str]]:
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


def unsupported_in_lora(config: VllmConfig) -> Iterator[tuple[str, str]]:
    model = config.model_config
    if config.lora_config is None:
        return
    if model.is_moe or model.use_mla:
        yield "--enable-lora on a model with experts or MLA", "Merge the adapter into the weights"
    if model.dtype == torch.float32:
        yield "--enable-lora in float32", "Pass --dtype bfloat16 or float16"
    if (family := describe(model)) and not family.gated:  # its adapters name other modules
        yield f"--enable-lora on its own {model.architecture}", "Pass --model-impl transformers"


def unsupported_in_speculation(config: VllmConfig) -> Iterator[tuple[str, str]]:
    if (speculation := config.speculative_config) and speculation.method not in _DRAFTERS:
        yield f"speculation by {speculation.method}", f"Pass one of {', '.join(_DRAFTERS)}"
