"""The CPU, under Triton's interpreter: the same kernels, for testing and for reading along."""

import psutil
from vllm.platforms import builtin_platform_plugins

from vllm_plugin.targets import Device, Hardware, hookimpl
from vllm_plugin.targets.accelerator import Accelerator, Cpu
from vllm_plugin.targets.rivals import claims_machine, rival_platforms

_NO_GPU = (
    "No GPU driver was found, so the kernels run on the CPU under Triton's interpreter. Answers "
    "are right, but a token takes about a second. Set VLLM_TRITON_TARGET=interpreter to say that "
    "this is meant."
)


def _another_platform_is_present() -> bool:
    return bool(rival_platforms()) or any(map(claims_machine, builtin_platform_plugins.values()))


@hookimpl
def target_detect(requested: bool) -> Hardware | None:
    if not requested and _another_platform_is_present():
        return None
    return Hardware(
        "cpu",
        (Device("CPU (Triton interpreter)", psutil.virtual_memory().total),),
        # Unless the second is empty, vLLM swaps Triton for a placeholder where it finds no GPU.
        environment={"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        warning=None if requested else _NO_GPU,
    )


@hookimpl
def target_accelerator() -> Accelerator:
    return Cpu()
