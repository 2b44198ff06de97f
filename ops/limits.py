"""What a device offers a kernel."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class DeviceLimits:
    """The facts that tiles are chosen from."""

    arch: str  # "sm_90", "gfx942", "interpreter"
    shared_memory: int  # bytes that one program may use
    multiprocessors: int
    fp8: bool = False
    tma: bool = False
    dependent_launch: bool = False
    device_type: str = "cuda"  # where torch keeps the tensors


INTERPRETER_LIMITS = DeviceLimits("interpreter", 1 << 30, multiprocessors=1, device_type="cpu")


def nvidia_limits(capability: int, shared_memory: int, multiprocessors: int) -> DeviceLimits:
    """The limits of an NVIDIA chip; `capability` is 90 for sm_90."""
    return DeviceLimits(
        f"sm_{capability}",
        shared_memory,
        multiprocessors,
        fp8=capability >= 89,
        tma=capability >= 90,
        dependent_launch=capability >= 90,
    )


def read_gpu_limits(device: torch.device) -> DeviceLimits:
    """Ask torch. This initialises the GPU."""
    gpu: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        arch = gpu.gcnArchName.split(":")[0]
        return DeviceLimits(arch, gpu.shared_memory_per_block, gpu.multi_processor_count)
    return nvidia_limits(
        gpu.major * 10 + gpu.minor, gpu.shared_memory_per_block_optin, gpu.multi_processor_count
    )
