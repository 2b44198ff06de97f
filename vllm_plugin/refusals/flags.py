"""Flags of `vllm serve` that would reach a compiled extension, or that nothing here would heed.

tests/plugin/flags.py accounts for every flag, these and the rest.
"""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from vllm import envs
from vllm.config import CompilationConfig, VllmConfig

from vllm_plugin.compat.releases import is_older_than

DROP = "Drop the flag"

# These hold vLLM's own modules or their weights' names, or load through code for its own platforms.
_OTHER_LOADERS = (
    "ipc_cache",
    "model_share",
    "modelexpress",
    "runai_streamer_sharded",
    "tensorizer",
)
_GPU_LOADERS = "fastsafetensors", "instanttensor"
IR_PROVIDERS = ("triton_platform", "triton", "native")


def _media(config: VllmConfig) -> Any:
    return config.model_config.multimodal_config


# Flags that are refused with any value but their default, and whether a config has each on.
SWITCHES: dict[str, Callable[[VllmConfig], Any]] = {
    "--enable-nccl-comm-suspend": lambda c: c.model_config.enable_nccl_comm_suspend,
    "--checkpoint-prepare-on-startup": lambda c: c.model_config.checkpoint_prepare_on_startup,
    "--enable-cumem-allocator": lambda c: c.model_config.enable_cumem_allocator,
    "--ec-transfer-config": lambda c: c.ec_transfer_config,
    "--offload-group-size": lambda c: c.offload_config.prefetch.offload_group_size,
    "--decode-context-parallel-size": lambda c: c.parallel_config.decode_context_parallel_size > 1,
    "--prefill-context-parallel-size": (
        lambda c: c.parallel_config.prefill_context_parallel_size > 1
    ),
    "--enable-elastic-ep": lambda c: c.parallel_config.enable_elastic_ep,
    "--enable-eplb": lambda c: c.parallel_config.enable_eplb,
    "--enable-dbo": lambda c: c.parallel_config.enable_dbo,
    "--ubatch-size": lambda c: c.parallel_config.use_ubatching and not c.parallel_config.enable_dbo,
    "--enable-fault-tolerance": lambda c: c.parallel_config.enable_fault_tolerance,
    "--enable-batch-sharded-sampling": lambda c: c.parallel_config.enable_batch_sharded_sampling,
    "--kv-sharing-fast-prefill": lambda c: c.cache_config.kv_sharing_fast_prefill,
    "--use-replayssm": lambda c: c.cache_config.use_replayssm,
    "--enable-mamba-cache-stochastic-rounding": lambda c: c.mamba_config.enable_stochastic_rounding,
    "--diffusion-config": lambda c: c.diffusion_config,
    "--engram-config": lambda c: c.engram_config,
    "--enable-layerwise-nvtx-tracing": (
        lambda c: c.observability_config.enable_layerwise_nvtx_tracing
    ),
    "--mm-encoder-only": lambda c: _media(c) and _media(c).mm_encoder_only,
    "--mm-encoder-attn-dtype": lambda c: _media(c) and _media(c).mm_encoder_attn_dtype,
}
if not is_older_than("0.36.0"):
    SWITCHES["--model-share-config"] = lambda c: c.model_share_config


def _choices(config: VllmConfig) -> Iterator[tuple[str, Any, str]]:
    """Each flag that picks an implementation, its value, and the one that is here.

    Such flags are dropped from the arguments, so this finds what reached the config another way.
    """
    kernels, media = config.kernel_config, config.model_config.multimodal_config
    yield "--moe-backend", kernels.moe_backend, "triton"
    yield "--linear-backend", kernels.linear_backend, "triton"
    yield "--all2all-backend", config.parallel_config.all2all_backend, "allgather_reducescatter"
    if media and media.mm_encoder_attn_backend:
        yield "--mm-encoder-attn-backend", media.mm_encoder_attn_backend.name, "TORCH_SDPA"
    if isinstance(config.additional_config, dict):
        yield "--gdn-prefill-backend", config.additional_config.get("gdn_prefill_backend"), "triton"


def unsupported_in_compilation(compilation: CompilationConfig) -> Iterator[tuple[str, str]]:
    if compilation.mode:
        yield "torch.compile", "Drop `mode` from --compilation-config (CUDA graphs stay on)"
    for name in "compile_sizes", "compile_mm_encoder", "cudagraph_mm_encoder", "inductor_passes":
        if getattr(compilation, name):
            yield f"{name} in --compilation-config", "Drop it"


def unsupported_in_flags(config: VllmConfig) -> Iterator[tuple[str, str]]:
    yield from ((flag, DROP) for flag, is_on in SWITCHES.items() if is_on(config))
    yield from unsupported_in_compilation(config.compilation_config)
    if config.kernel_config.monokernel:
        yield "decode_backend in --additional-config", "Drop it"
    for flag, value, ours in _choices(config):
        if value not in (None, "auto", ours):
            yield f"{flag} {value}", f"Drop the flag or pass {ours}"
    if (loader := config.load_config.load_format) in _OTHER_LOADERS:
        yield f"--load-format {loader}", "Drop the flag to load safetensors or PyTorch files"
    if loader in _GPU_LOADERS and config.device_config.device_type != "cuda":
        yield f"--load-format {loader} without a GPU", DROP
    for providers in asdict(config.kernel_config.ir_op_priority).values():
        for provider in set(providers) - set(IR_PROVIDERS):
            yield f"{provider} in --ir-op-priority", DROP
    if config.attention_config.hisparse_config:
        yield "hisparse_config in --attention-config", "Drop it"

    parallel = config.parallel_config
    if parallel.worker_cls.startswith("vllm."):
        yield f"--worker-cls {parallel.worker_cls}", DROP
    if parallel.numa_bind and not parallel.numa_bind_nodes:
        yield "--numa-bind without a list of nodes", "Pass --numa-bind-nodes too"
    if envs.VLLM_USE_NCCL_SYMM_MEM:
        yield "VLLM_USE_NCCL_SYMM_MEM=1", "Unset it"
