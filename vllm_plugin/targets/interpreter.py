"""The CPU, under Triton's interpreter: the same kernels, for testing and for reading along."""

from importlib.metadata import entry_points

import psutil
from vllm import envs
from vllm.platforms import builtin_platform_plugins

from vllm_plugin.targets import Device, Hardware, hookimpl

_NO_GPU = (
    "No GPU driver was found, so the kernels run on the CPU under Triton's interpreter. Answers "
    "are right, but a token takes about a second. Set VLLM_TRITON_TARGET=interpreter to say that "
    "this is meant."
)


def _another_platform_is_present() -> bool:
    allowed = envs.VLLM_PLUGINS
    detectors = [
        *builtin_platform_plugins.values(),
        *(
            lambda point=point: point.load()()
            for point in entry_points(group="vllm.platform_plugins")
            if point.module != "vllm_plugin.entry_points"
            and (allowed is None or point.name in allowed)
        ),
    ]
    for detect in detectors:
        try:
            if detect() is not None:
                return True
        except Exception:
            continue  # vLLM, too, takes a failing detector for an absent platform, and logs it.
    return False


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
