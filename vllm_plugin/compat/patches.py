"""Every name of vLLM's or torch's that the plugin rebinds, and every op that it fills in.

Only workers apply them, except those to the config, to the metrics, for offloading, for steps
in flight and for `explain`. Those that depend on the device are in devices.py.
tests/plugin/test_patches.py fails once one is no longer needed.
"""

import functools
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from vllm_plugin.compat import no_streams, views
from vllm_plugin.compat.instanttensor import OnAnNvidiaGpu
from vllm_plugin.compat.releases import is_older_than


@dataclass(frozen=True)
class Patch:
    name: str
    replacement: Any
    reason: str


@dataclass(frozen=True)
class Around:
    """A replacement that calls one of our functions, with the original as its first argument."""

    function: str

    def wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original, updated=())  # A class has members that are not for a function.
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return pkgutil.resolve_name(self.function)(original, *args, **kwargs)

        return wrapper


CONFIG_PATCHES = (
    Patch(
        "vllm.engine.arg_utils.EngineArgs.create_engine_config",
        Around("vllm_plugin.refusals.command_line:create_checked_config"),
        "No hook sees the flags as they were given: vLLM overwrites some, and stops at others.",
    ),
    Patch(
        "vllm.model_executor.models.config.Gemma4Config.verify_and_update_config",
        no_streams.do_nothing,
        "It loads the compiled FlashAttention, and then sets --attention-backend as a user would, "
        "before the platform is asked.",
    ),
    Patch(
        "vllm.model_executor.models.config.GptOssForCausalLMConfig.verify_and_update_config",
        Around("vllm_plugin.compat.graph_sizes:keep_graph_sizes"),
        "It sets the CUDA graphs' sizes as a user would, before the platform is asked.",
    ),
)

_STATS_STAY_OFF = "The hook for loggers would turn statistics on against --disable-log-stats."
METRICS_PATCHES = (
    Patch(
        "vllm.v1.metrics.loggers.PrometheusStatLogger.__init__",
        Around("vllm_plugin.metrics:add_counter"),
        _STATS_STAY_OFF,
    ),
    Patch(
        "vllm.v1.metrics.loggers.PrometheusStatLogger.record",
        Around("vllm_plugin.metrics:count_step"),
        _STATS_STAY_OFF,
    ),
)

WORKER_PATCHES = (
    Patch(
        "vllm.model_executor.model_loader.base_loader.initialize_model",
        Around("vllm_plugin.worker.building:build_and_announce"),
        "No hook lies between building a model and loading its weights.",
    ),
    Patch(
        "vllm.model_executor.layers.fused_moe.config.FusedMoEConfig.__post_init__",
        Around("vllm_plugin.compat.state_space:accept_ungated_experts"),
        "It rejects experts without a gate on all but vLLM's built-in platforms.",
    ),
    Patch(
        "vllm.model_executor.layers.attention.chunked_local_attention"
        ".create_chunked_local_attention_backend",
        Around("vllm_plugin.worker.chunked_attention:chunked_backend"),
        "Its metadata builder waits for the device in every step.",
    ),
)

LORA_PATCHES = (
    Patch(
        "vllm.lora.layers.fused_moe.FusedMoEWithLoRA.__init__",
        Around("vllm_plugin.layers.lora:wrap_experts"),
        "It wraps only experts that run on one of vLLM's modular kernels.",
    ),
)

# Only for Kimi Linear, since the module is slow to import.
KIMI_LINEAR_PATCHES = (
    Patch(
        "vllm.models.kimi_k3.nvidia.model.MultiHeadLatentAttention",
        Around("vllm_plugin.layers.kimi:build_latent_attention"),
        "It calls compiled kernels, and is no pluggable layer.",
    ),
    Patch(
        "vllm.models.kimi_k3.nvidia.model.enable_kimi_k3_low_latency_gemm",
        no_streams.do_nothing,
        "It picks compiled matmuls by the device's capability, whatever the platform.",
    ),
    Patch(
        "vllm.models.kimi_k3.nvidia.model.maybe_init_gemm_rs_ar",
        no_streams.do_nothing,
        "It imports the CUTLASS DSL, for a kernel that fuses a matmul with its all-reduce.",
    ),
)

INSTANTTENSOR_PATCHES = (
    Patch(
        "vllm.model_executor.model_loader.weight_utils.current_platform",
        OnAnNvidiaGpu(),
        "Its InstantTensor reader needs only an NVIDIA GPU, but asks for vLLM's own platform.",
    ),
)

OFFLOADING_PATCHES = (
    Patch(
        "vllm.v1.engine.core.EngineCore.collective_rpc",
        Around("vllm_plugin.compat.offloaded_blocks:forget_after_new_weights"),
        "After new weights, blocks from the old ones would come back from host memory.",
    ),
    Patch(
        "vllm.v1.engine.core.EngineCore.reset_prefix_cache",
        Around("vllm_plugin.compat.offloaded_blocks:reset_prefix_cache"),
        "It keeps those blocks too.",
    ),
)

# Only with VLLM_ENABLE_V1_MULTIPROCESSING=0.
IN_PROCESS_PATCHES = (
    Patch(
        "vllm.v1.engine.core_client.InprocClient.sleep",
        Around("vllm_plugin.compat.steps_in_flight:end_steps_first"),
        "It empties the caches under steps in flight, or ends those and drops their tokens.",
    ),
    Patch(
        "vllm.v1.engine.core_client.InprocClient.reset_prefix_cache",
        Around("vllm_plugin.compat.steps_in_flight:end_steps_first"),
        "It empties the cache under steps in flight.",
    ),
)

ROUTED_EXPERTS_PATCHES = (
    Patch(
        "vllm.v1.engine.async_llm.AsyncLLM.reset_prefix_cache",
        Around("vllm_plugin.compat.steps_in_flight:reset_in_a_pause"),
        "A reset of running requests stops the engine if a step's routed experts are in flight.",
    ),
)

# Only in `vllm-plugin explain`.
EXPLAIN_PATCHES = (
    Patch(
        "vllm.model_executor.models.registry._run_in_subprocess",
        Around("vllm_plugin.explain:inspect_in_this_process"),
        "It imports vLLM anew to inspect a model's class, which would double the command's time.",
    ),
)

GPU_PATCHES = [
    Patch(
        "vllm.model_executor.warmup.kernel_warmup.qwen_triton_warmup",
        no_streams.do_nothing,
        "It compiles vLLM's kernels for the gated delta net, whichever class the layer has.",
    ),
    Patch(
        "vllm.distributed.device_communicators.pynccl_wrapper.NCCLLibrary.__init__",
        Around("vllm_plugin.compat.nccl:load_without_unused_functions"),
        "On all platforms but its own ROCm, it demands functions that only the newest NCCL has.",
    ),
]

if is_older_than("0.36.0"):
    GPU_PATCHES += [
        Patch(
            "vllm.v1.worker.gpu.buffer_utils.get_accelerator_view_from_cpu_tensor",
            Around("vllm_plugin.compat.devices:view_through_the_platform"),
            "The runner's pinned (UVA) buffers need it, and vLLM's is compiled. Later releases ask "
            "the platform.",
        ),
    ]


@functools.cache
def _apply(patch: Patch) -> None:
    owner_name, _, attribute = patch.name.rpartition(".")
    owner, replacement = pkgutil.resolve_name(owner_name), patch.replacement
    original = getattr(owner, attribute)  # A name that has gone must fail here, not be created.
    if isinstance(replacement, Around):
        replacement = replacement.wrap(original)
    setattr(owner, attribute, replacement)


def apply_patches(patches: Iterable[Patch]) -> None:
    """Apply each that this process has not applied yet."""
    for patch in patches:
        _apply(patch)


@functools.cache
def provide_missing_ops() -> torch.library.Library:
    """Define what graph capture calls in vLLM's compiled extension. The cache keeps it defined."""
    library = torch.library.Library("_C", "FRAGMENT")
    library.define("weak_ref_tensor(Tensor tensor) -> Tensor")
    library.impl("weak_ref_tensor", views.weak_view, "CompositeExplicitAutograd")
    return library
