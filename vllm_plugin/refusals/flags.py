"""Flags of `vllm serve` that would reach a compiled extension, or that nothing here would heed.

tests/plugin/flags.py accounts for every flag, these and the rest.
"""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from vllm import envs
from vllm.config import VllmConfig

# These hold vLLM's own modules or their weights' names, or load through code for its own platforms.
_OTHER_LOADERS = (
    "fastsafetensors",
    "instanttensor",
    "ipc_cache",
    "modelexpress",
    "runai_streamer_sharded",
    "sharded_state",
    "tensorizer",
)
_IR_PROVIDERS = {"triton_platform", "triton", "native"}


def _switches(config: VllmConfig) -> dict[str, Any]:
    """Whether each is on."""
    parallel, offload, cache = config.parallel_config, config.offload_config, config.cache_config
    kernels, media = config.kernel_config, config.model_config.multimodal_config
    observed = config.observability_config
    return {
        "--kv-transfer-config": config.kv_transfer_config,
        "--kv-offloading-size": cache.kv_offloading_size is not None,
        "--ec-transfer-config": config.ec_transfer_config,
        "--weight-transfer-config": config.weight_transfer_config,
        "--cpu-offload-gb": offload.uva.cpu_offload_gb,
        "--offload-group-size": offload.prefetch.offload_group_size,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--enable-elastic-ep": parallel.enable_elastic_ep,
        "--enable-eplb": parallel.enable_eplb,
        "--enable-dbo": parallel.enable_dbo,
        "--ubatch-size": parallel.use_ubatching,
        "--enable-fault-tolerance": parallel.enable_fault_tolerance,
        "--enable-batch-sharded-sampling": parallel.enable_batch_sharded_sampling,
        "--enable-return-routed-experts": config.aux_output_config.enabled,
        "--kv-sharing-fast-prefill": cache.kv_sharing_fast_prefill,
        "--use-replayssm": cache.use_replayssm,
        "--diffusion-config": config.diffusion_config,
        "--engram-config": config.engram_config,
        "--monokernel": kernels.monokernel,
        "--enable-flashinfer-autotune": kernels.enable_flashinfer_autotune,
        "--enable-layerwise-nvtx-tracing": observed.enable_layerwise_nvtx_tracing,
        "--mm-encoder-only": media and media.mm_encoder_only,
        "--mm-encoder-attn-dtype": media and media.mm_encoder_attn_dtype,
    }


def _choices(config: VllmConfig) -> Iterator[tuple[str, Any, str]]:
    """Each flag that picks an implementation, its value, and the one that is here."""
    kernels, media = config.kernel_config, config.model_config.multimodal_config
    yield "--moe-backend", kernels.moe_backend, "triton"
    yield "--linear-backend", kernels.linear_backend, "triton"
    yield "--all2all-backend", config.parallel_config.all2all_backend, "allgather_reducescatter"
    if media and media.mm_encoder_attn_backend:
        yield "--mm-encoder-attn-backend", media.mm_encoder_attn_backend.name, "TORCH_SDPA"
    if isinstance(config.additional_config, dict):
        yield "--gdn-prefill-backend", config.additional_config.get("gdn_prefill_backend"), "triton"


def unsupported_in_flags(config: VllmConfig) -> Iterator[tuple[str, str]]:
    yield from ((flag, "Drop the flag") for flag, is_on in _switches(config).items() if is_on)
    for flag, value, ours in _choices(config):
        if value not in (None, "auto", ours):
            yield f"{flag} {value}", f"Drop the flag or pass {ours}"
    if (loader := config.load_config.load_format) in _OTHER_LOADERS:
        yield f"--load-format {loader}", "Drop the flag to load safetensors or PyTorch files"
    for providers in asdict(config.kernel_config.ir_op_priority).values():
        for provider in set(providers) - _IR_PROVIDERS:
            yield f"{provider} in --ir-op-priority", "Drop the flag"
    for name in "compile_sizes", "compile_mm_encoder", "cudagraph_mm_encoder", "inductor_passes":
        if getattr(config.compilation_config, name):
            yield f"{name} in --compilation-config", "Drop it"
    if config.attention_config.hisparse_config:
        yield "hisparse_config in --attention-config", "Drop it"

    parallel = config.parallel_config
    if parallel.worker_cls.startswith("vllm."):
        yield f"--worker-cls {parallel.worker_cls}", "Drop the flag"
    if parallel.numa_bind and not parallel.numa_bind_nodes:
        yield "--numa-bind without a list of nodes", "Pass --numa-bind-nodes too"
    if envs.VLLM_USE_NCCL_SYMM_MEM:
        yield "VLLM_USE_NCCL_SYMM_MEM=1", "Unset it"
