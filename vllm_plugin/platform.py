"""The platform: what vLLM asks about the device, and the classes it should run on it.

vLLM imports this while `vllm.config` is still loading, and in processes that must not initialise
CUDA. So the worker and the backend are named by string, and the rest is imported on use.
"""

import functools
import os
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from vllm import envs
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

from vllm_plugin.compat import config as compat_config
from vllm_plugin.compat.kv_transfer import keep_cache_shareable, register_device_runtime
from vllm_plugin.compat.sleep import choose_sleep_backend
from vllm_plugin.compat.untested import check_release
from vllm_plugin.errors import UnsupportedError
from vllm_plugin.log import logger
from vllm_plugin.targets import Device
from vllm_plugin.targets.accelerator import Accelerator
from vllm_plugin.targets.selection import active_target
from vllm_plugin.targets.target import Target, attribute_errors_to
from vllm_plugin.variables import TARGET_VARIABLE, TORCH_OPS_VARIABLE, requested_target

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.config.kernel import IrOpPriorityConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

ATTENTION_BACKEND = "vllm_plugin.attention.backend.PagedAttentionBackend"
LATENT_BACKEND = "vllm_plugin.attention.mla.backend.MLABackend"
ENCODER_BACKEND = "vllm_plugin.attention.encoder.EncoderAttentionBackend"
IMAGE_BACKEND = "vllm_plugin.attention.images.ImageAttentionBackend"
# By device type. vLLM's worker opens only CUDA devices.
_WORKERS = {
    "cuda": "vllm_plugin.worker.gpu_worker.GpuWorker",
    "cpu": "vllm_plugin.worker.interpreter_worker.InterpreterWorker",
}
_OTHER_WORKER = "vllm_plugin.worker.accelerator_worker.AcceleratorWorker"
_ONE_GPU_TESTED = (
    "vllm-triton-platform has never been run on several GPUs: its parallelism is tested with two "
    "ranks on one card. Compare its answers with stock vLLM's before you rely on them."
)

# Known variables draw no warning, and vLLM passes them on to its Ray workers.
envs.environment_variables[TARGET_VARIABLE] = requested_target
envs.environment_variables[TORCH_OPS_VARIABLE] = lambda: os.environ.get(TORCH_OPS_VARIABLE, "")
compat_config.ask_for_breakable_graphs()


class TritonPlatform(Platform):
    """Every target's. `is_cuda_alike()` stays false: it leads vLLM to its compiled ops."""

    _enum = PlatformEnum.OOT
    accelerator: ClassVar[Accelerator]
    # The interpreter's ranks, too, take Ray's GPUs: vLLM asks Ray for an accelerator's ids.
    ray_device_key = "GPU"
    ray_noset_device_env_vars: ClassVar[list[str]] = ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"]
    # vLLM would give small functions to Inductor, such as the mask of a sharded embedding.
    simple_compile_backend = "eager"

    def __init__(self) -> None:
        self.drive(self.target().accelerator)

    @classmethod
    def drive(cls, accelerator: Accelerator) -> None:
        """Take the names that vLLM reads of the class from `accelerator`."""
        cls.accelerator, cls.dist_backend = accelerator, accelerator.dist_backend
        cls.device_name = cls.device_type = accelerator.device_type
        cls.dispatch_key = torch._C._dispatch_key_for_device(accelerator.device_type)
        variable = accelerator.visibility_variable
        cls.device_control_env_var = variable or Platform.device_control_env_var

    @classmethod
    def target(cls) -> Target:
        target = active_target()
        assert target is not None, "vLLM chose this platform although its entry point declined"
        return target

    @classmethod
    def _device(cls, device_id: int) -> Device:
        devices = cls.target().hardware.devices
        if cls.device_type == "cpu":  # All ranks share it.
            return devices[0]
        index = cls.device_id_to_physical_device_id(device_id)
        if not 0 <= index < len(devices):
            variable = cls.accelerator.visibility_variable
            raise UnsupportedError(
                f"Device {index} is asked for, and this machine has {len(devices)}. Use fewer "
                f"ranks{f', or correct or unset {variable}' if variable else ''}."
            )
        return devices[index]

    @classmethod
    def device_control_id_to_physical_device_id(cls, device_id: str) -> int:
        for index, device in enumerate(cls.target().hardware.devices):
            if not device_id.isdigit() and device.uuid and device.uuid.startswith(device_id):
                return index
        # A MIG slice's id does not name its card. A process sees one slice, as its device 0.
        return 0 if device_id.startswith("MIG-") else int(device_id)

    @classmethod
    def device_of_rank(cls, local_rank: int) -> torch.device:
        visible = os.environ.get(cls.device_control_env_var)
        if visible and local_rank >= len(visible.split(",")):
            raise UnsupportedError(
                f"{cls.device_control_env_var}={visible} leaves no device for rank {local_rank}. "
                "List more devices there, or use fewer ranks."
            )
        cls._device(local_rank)
        return torch.device(cls.device_type, cls.logical_device_id_to_visible_device_id(local_rank))

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return cls._device(device_id).name

    @classmethod
    def get_device_uuid(cls, device_id: int = 0) -> str:
        return cls._device(device_id).uuid

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return cls._device(device_id).memory

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> DeviceCapability | None:
        capability = cls._device(device_id).capability
        return None if capability is None else DeviceCapability(*capability)

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM's compiled extensions stay unloaded."""
        compat_config.hide_optional_extensions()

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        from vllm.triton_utils.dispatcher import register_kernels

        target = cls.target()
        if kernels := target.kernels_of_vllm():
            with attribute_errors_to(target.name):
                register_kernels(kernels)

    @classmethod
    def import_ir_kernels(cls) -> None:
        import vllm_plugin.layers.norm  # noqa: F401

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: "VllmConfig") -> "IrOpPriorityConfig":
        from vllm.config.kernel import IrOpPriorityConfig

        ours = ["triton_platform", "native"]
        return IrOpPriorityConfig.with_default(["native"], rms_norm=ours, fused_add_rms_norm=ours)

    @staticmethod
    @functools.cache
    def register_with_vllm() -> None:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        from vllm_plugin.compat.pacing import hide_custom_scheduler_warning
        from vllm_plugin.compat.patches import CONFIG_PATCHES, METRICS_PATCHES, apply_patches
        from vllm_plugin.layers import register_layers

        register_backend(AttentionBackendEnum.CUSTOM, ATTENTION_BACKEND)
        apply_patches(CONFIG_PATCHES + METRICS_PATCHES)
        register_layers()
        hide_custom_scheduler_warning()
        register_device_runtime()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm_plugin.compat.model_quirks import spell_out_config
        from vllm_plugin.refusals import refuse_unsupported

        if vllm_config.model_config is not None:
            spell_out_config(vllm_config.model_config, vllm_config.cache_config)
        compat_config.limit_default_length(vllm_config)
        refuse_unsupported(vllm_config)
        compat_config.run_without_torch_compile(vllm_config)
        if vllm_config.quant_config is not None:
            from vllm_plugin.layers.quantised.configs import adopt_quantisation

            adopt_quantisation(vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        parallel, target = vllm_config.parallel_config, cls.target()
        if parallel.worker_cls == "auto":
            parallel.worker_cls = _WORKERS.get(cls.device_type, _OTHER_WORKER)
        vllm_config.kernel_config.enable_flashinfer_autotune = False
        compat_config.keep_images_in_one_chunk(vllm_config)
        choose_sleep_backend(vllm_config)
        keep_cache_shareable(vllm_config)
        if cls.device_type == "cuda":
            compat_config.size_cache_from_measured_memory(vllm_config)
        if cls.dist_backend == "nccl" and parallel.world_size_across_dp > 1:
            logger.warning_once(_ONE_GPU_TESTED)
        if vllm_config.model_config is not None:
            for warning in filter(None, (check_release(), *target.warnings)):
                logger.warning_once(warning)

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        from vllm_plugin.refusals import refuse_quantisation_method

        refuse_quantisation_method(quant)
        import vllm_plugin.layers.quantised.configs  # noqa: F401

    @classmethod
    def check_if_supports_dtype(cls, dtype: torch.dtype) -> None:
        from vllm_plugin.refusals import refuse_dtype

        refuse_dtype(dtype)

    def is_sleep_mode_available(self) -> bool:
        """Say yes: the refusals name the devices that cannot sleep, and the way out."""
        return True

    def is_cumem_allocator_available(self) -> bool:
        """vLLM asks only if the flag is given, and a no would not name the way out."""
        from vllm_plugin.refusals import refuse_flag

        refuse_flag("--enable-cumem-allocator")

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: "AttentionBackendEnum",
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        from vllm.utils.import_utils import resolve_obj_by_qualname

        backend = LATENT_BACKEND if attn_selector_config.use_mla else ATTENTION_BACKEND
        if attn_selector_config.attn_type == "encoder_only":
            backend = ENCODER_BACKEND
        elif attn_selector_config.use_mm_prefix and backend == ATTENTION_BACKEND:
            backend = IMAGE_BACKEND
        resolve_obj_by_qualname(backend).refuse_unsupported(attn_selector_config)
        return backend

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: Any) -> Any:
        from vllm.utils.import_utils import resolve_obj_by_qualname

        return resolve_obj_by_qualname("vllm_plugin.attention.mla.backend.NoPrefillBackend")

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_plugin.worker.communicator.Communicator"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm_plugin.layers.lora.TritonPunicaWrapper"

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def check_runner_kv_caches_multi_layer(cls) -> None:
        """The runner is vLLM's GPU runner, which allows it."""

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        cls.accelerator.set_device_index(device)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        cls.accelerator.manual_seed_all(seed)

    @classmethod
    def current_stream(cls) -> Any:
        return cls.accelerator.current_stream()

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        target = cls.target()
        return target.limits(torch.device(target.hardware.device_type, device_id)).multiprocessors

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        cls.accelerator.empty_cache()
        cls.accelerator.reset_peak_memory_stats(device)
        return float(cls.accelerator.memory_stats(device).get("allocated_bytes.all.current", 0))

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        """NIXL's connector asks this on a CPU, and would bind the worker to a core of each."""
        return []

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        """vLLM takes a yes to mean that the device can address such memory too."""
        return cls.accelerator.has_pinned_views and super().is_pin_memory_available()

    @classmethod
    def get_accelerator_view_from_cpu_tensor(cls, cpu_tensor: torch.Tensor) -> torch.Tensor:
        from vllm_plugin.compat.views import device_view

        return device_view(cpu_tensor, torch.device(cls.device_type))

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        """A torch reference may wait for the device, which a graph cannot."""
        return cls.accelerator.Graph is not None and not cls.target().torch_ops

    @classmethod
    def graph_pool_handle(cls) -> Any:
        return cls.accelerator.graph_pool_handle()

    @classmethod
    def is_current_stream_capturing(cls) -> bool:
        return cls.accelerator.is_current_stream_capturing()

    def get_cudagraph_capture_defaults(self, vllm_config: "VllmConfig") -> Any:
        from vllm_plugin.compat.graph_sizes import graph_defaults

        return graph_defaults(vllm_config)

    @classmethod
    def get_decode_cudagraph_capture_grid(cls, max_requests: int) -> list[int]:
        from vllm_plugin.compat.graph_sizes import graph_sizes

        return graph_sizes(max_requests)

    @classmethod
    def get_prefill_cudagraph_capture_grid(
        cls, max_tokens: int, dense_head: bool = False
    ) -> list[int]:
        from vllm_plugin.compat.graph_sizes import graph_sizes

        return graph_sizes(max_tokens, every_small_one=dense_head)
