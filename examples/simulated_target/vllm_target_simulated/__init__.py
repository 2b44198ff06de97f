"""The target for a **simulated** device that is not CUDA. docs/porting.md goes through it.

This module is imported on every machine that has the package, so its hooks do the other imports.
"""

from typing import TYPE_CHECKING

from vllm_plugin.targets import Device, Hardware, hookimpl

if TYPE_CHECKING:
    from vllm_plugin.ops.limits import DeviceLimits
    from vllm_plugin.ops.tiles import TilePolicy
    from vllm_plugin.targets.accelerator import Accelerator


@hookimpl
def target_detect(requested: bool) -> Hardware | None:
    if not requested:  # A real target would ask its driver, and claim the machine by itself.
        return None
    from torch_simulated import DEVICES, MEMORY, TYPE

    return Hardware(
        TYPE,
        (Device("Simulated device", MEMORY),) * DEVICES,
        # Its Triton back end is the interpreter. vLLM accepts that only if the second is empty.
        environment={"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        warning="This device is simulated on the CPU. Its speed means nothing.",
    )


@hookimpl
def target_accelerator() -> "Accelerator":
    import torch_simulated
    from vllm_target_simulated.accelerator import Simulated

    torch_simulated.plug_in()
    return Simulated()


@hookimpl
def target_limits() -> "DeviceLimits":
    from torch_simulated import TYPE
    from vllm_plugin.ops.limits import DeviceLimits

    return DeviceLimits("simulated", shared_memory=1 << 30, multiprocessors=1, device_type=TYPE)


@hookimpl
def target_tiles() -> "TilePolicy":
    from vllm_plugin.ops.tiles import InterpreterTiles

    return InterpreterTiles()
