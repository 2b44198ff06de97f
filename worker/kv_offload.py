"""The device runtime through which vLLM's offloading connector copies KV blocks to host memory.

vLLM's own runtimes call a compiled copy. Here one kernel reads and writes the pinned host memory.
"""

from collections.abc import Sequence
from types import SimpleNamespace

import torch
from vllm.distributed.device_communicators.cuda_wrapper import CudaRTLibrary
from vllm.platforms import current_platform

from vllm_plugin import ops
from vllm_plugin.compat.patches import OFFLOADING_PATCHES, apply_patches
from vllm_plugin.compat.releases import is_older_than
from vllm_plugin.errors import UnsupportedError

if not is_older_than("0.36.0"):  # No earlier release has the hook that imports this module.
    from vllm.v1.kv_offload.cpu.engines.torch import TorchCopyEngine, TorchEngineConfig
    from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities


class TritonDeviceRuntime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True, shared_region=True)

    def __init__(self) -> None:
        apply_patches(OFFLOADING_PATCHES)  # The scheduler's process makes one too.

    def create_copy_engine(
        self, *, device_to_cpu: bool, host_memory_is_pinned: bool, page_sizes: Sequence[int]
    ) -> TorchCopyEngine:
        device = torch.device(current_platform.device_type)
        is_on_host = device.type == "cpu"
        if not (is_on_host or host_memory_is_pinned):
            raise UnsupportedError(
                "vllm-triton-platform offloads the KV cache only to pinned host memory, and the "
                "driver would not pin it. Lower --kv-offloading-size, or drop it."
            )

        def copy(
            sources: torch.Tensor, targets: torch.Tensor, sizes: torch.Tensor, **_: bool
        ) -> None:
            ops.copy_ranges(sources, targets, sizes, device)

        copy(*torch.zeros(3, 1, dtype=torch.int64, device="cpu"))  # to compile it
        # A stream is its own context.
        streams = SimpleNamespace(Stream=torch.Stream, stream=lambda stream: stream)
        config = TorchEngineConfig(streams, copy, enable_timing=not is_on_host)
        return TorchCopyEngine(config, device_to_cpu=device_to_cpu)

    def register_host(self, ptr: int, num_bytes: int) -> bool:
        return bool(CudaRTLibrary().cudaHostRegister(ptr, num_bytes) == 0)

    def unregister_host(self, ptr: int) -> None:
        CudaRTLibrary().cudaHostUnregister(ptr)
