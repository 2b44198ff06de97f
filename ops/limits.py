"""A device's resources and features, as far as kernels depend on them."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class DeviceLimits:
    """The device properties that tiles are chosen from."""

    arch: str  # "sm_90", "gfx942", "interpreter"
    shared_memory: int  # bytes that one program may use
    multiprocessors: int  # SMs, or AMD's compute units
    fp8: bool = False  # FP8 tensor cores
    tma: bool = False
    dependent_launch: bool = False  # PDL
    device_type: str = "cuda"  # where torch keeps the tensors


INTERPRETER_LIMITS = DeviceLimits("interpreter", 1 << 30, multiprocessors=1, device_type="cpu")


def nvidia_limits(capability: int, shared_memory: int, multiprocessors: int) -> DeviceLimits:
    """Return the limits of an NVIDIA chip; `capability` is 90 for sm_90."""
    return DeviceLimits(
        f"sm_{capability}",
        shared_memory,
        multiprocessors,
        fp8=capability >= 89,
        tma=capability >= 90,
        dependent_launch=capability >= 90,
    )


def read_gpu_limits(device: torch.device) -> DeviceLimits:
    """Read the limits of a GPU that `torch.cuda` drives. This initialises the GPU."""
    if device.type != "cuda":
        raise ValueError(
            f"torch does not know the limits of a {device.type} device. "
            "Return its DeviceLimits from the target's target_limits hook"
        )
    gpu: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        arch = gpu.gcnArchName.split(":")[0]
        return DeviceLimits(arch, gpu.shared_memory_per_block, gpu.multi_processor_count)
    return nvidia_limits(
        gpu.major * 10 + gpu.minor, gpu.shared_memory_per_block_optin, gpu.multi_processor_count
    )
