"""NVIDIA GPUs from Ampere (sm_80) on."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from vllm.utils.import_utils import import_pynvml

from vllm_plugin.errors import USE_STOCK
from vllm_plugin.targets import Device, Hardware, UnsupportedError, hookimpl
from vllm_plugin.targets.accelerator import Accelerator, Cuda
from vllm_plugin.targets.toolchain import check_toolchain

OLDEST_CAPABILITY = (8, 0)
_USE_CPU = "set VLLM_TRITON_TARGET=interpreter to run on the CPU"


def _describe(nvml: Any, index: int) -> Device:
    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    try:
        memory = int(nvml.nvmlDeviceGetMemoryInfo(handle).total)
    except (nvml.NVMLError_NotSupported, nvml.NVMLError_NoPermission):
        # Unified memory, or a MIG slice. The figure only picks vLLM's default batch limits.
        memory = 0
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    name, uuid = nvml.nvmlDeviceGetName(handle), nvml.nvmlDeviceGetUUID(handle)
    return Device(name, memory, (major, minor), uuid)


@contextlib.contextmanager
def _nvml() -> Iterator[Any]:
    """Yield NVML, which does not initialise CUDA, or None where there is no driver at all."""
    nvml = import_pynvml()
    try:
        nvml.nvmlInit()
        try:
            yield nvml
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError_LibraryNotFound:
        yield None
    except nvml.NVMLError as error:
        raise UnsupportedError(
            f"The NVIDIA driver is installed but does not work: {error}. "
            f"Repair it until `nvidia-smi` lists the GPU, or {_USE_CPU}."
        ) from error


def driver_version() -> str | None:
    with _nvml() as nvml:
        return None if nvml is None else str(nvml.nvmlSystemGetDriverVersion())


def _first_visible(devices: tuple[Device, ...]) -> Device:
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0].strip()
    for index, device in enumerate(devices):
        if first and (first == str(index) or device.uuid.startswith(first)):
            return device
    return devices[0]


@hookimpl
def target_detect() -> Hardware | None:
    with _nvml() as nvml:
        if nvml is None:
            return None
        devices = tuple(_describe(nvml, index) for index in range(nvml.nvmlDeviceGetCount()))
    if not devices:
        raise UnsupportedError(f"The NVIDIA driver lists no GPU. Attach one, or {_USE_CPU}.")
    device = _first_visible(devices)
    if device.capability and device.capability < OLDEST_CAPABILITY:
        raise UnsupportedError(
            f"{device.name} is sm_{device.capability[0]}{device.capability[1]}, and the kernels "
            f"need sm_80 or later. Pick a newer GPU with CUDA_VISIBLE_DEVICES, or {USE_STOCK}."
        )
    check_toolchain()
    return Hardware("cuda", devices)


@hookimpl
def target_accelerator() -> Accelerator:
    return Cuda()
