"""AMD GPUs. Opt-in: the kernels are compiled for gfx942 in CI, but have never run on one."""

import torch

from vllm_plugin.targets import Device, Hardware, UnsupportedError, hookimpl
from vllm_plugin.targets.accelerator import Accelerator, Cuda
from vllm_plugin.targets.toolchain import check_toolchain

_NEVER_RUN = (
    "The rocm target has been compiled for gfx942 but never run. "
    "Run `vllm-plugin conformance` before you trust its answers."
)


def _read_devices() -> tuple[Device, ...]:
    import amdsmi

    amdsmi.amdsmi_init()
    try:
        return tuple(
            Device(
                amdsmi.amdsmi_get_gpu_asic_info(handle)["market_name"],
                amdsmi.amdsmi_get_gpu_memory_total(handle, amdsmi.AmdSmiMemoryType.VRAM),
            )
            for handle in amdsmi.amdsmi_get_processor_handles()
        )
    finally:
        amdsmi.amdsmi_shut_down()


@hookimpl
def target_detect(requested: bool) -> Hardware | None:
    if not requested:
        return None
    if not torch.version.hip:
        raise UnsupportedError(
            f"The rocm target needs a ROCm build of torch, and {torch.__version__} is not one. "
            "Install the plugin into vLLM's ROCm environment, or unset VLLM_TRITON_TARGET."
        )
    devices = _read_devices()
    if not devices:
        return None
    check_toolchain()
    return Hardware("cuda", devices, warning=_NEVER_RUN)


@hookimpl
def target_accelerator() -> Accelerator:
    return Cuda()
