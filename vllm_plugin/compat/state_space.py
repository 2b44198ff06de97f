"""What Mamba2, its hybrids and Kimi Linear need, to run here on vLLM's own Triton kernels."""

import importlib
import math
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
from torch import nn
from vllm.platforms import current_platform

# By the class of a layer, the module that launches its kernels for prompts.
_LAUNCHERS = {
    "MambaMixer2": "vllm.model_executor.layers.mamba.ops.ssd_combined",
    "KimiGatedDeltaNetAttention": "vllm.models.kimi_k3.nvidia.ops.third_party.kda",
}
_KERNEL_PACKAGES = (
    "vllm.model_executor.layers.mamba.ops.",
    "vllm.models.kimi_k3.nvidia.ops.",
    "vllm.third_party.flash_linear_attention.ops.",
)


def _drop_racy_scan_configs() -> None:
    """Take from Mamba2's scan the configs that Triton miscompiles on sm_90, which write NaN.

    vLLM knows which they are, but drops them only if `is_cuda()`.
    """
    from vllm.model_executor.layers.mamba.ops import ssd_chunk_scan as scan

    as_cuda = SimpleNamespace(
        is_cuda=lambda: True, is_device_capability=current_platform.is_device_capability
    )
    kernel = scan._chunk_scan_fwd_kernel
    with mock.patch.object(scan, "current_platform", as_cuda):
        kernel.configs = scan._drop_racy_wgmma_configs(kernel.configs)


def _oddness(config: triton.Config) -> tuple[float, ...]:
    """Rank by distance from tiles of 64, then from 4 warps, and then by the fewest stages."""
    sizes = list(config.kwargs.values())
    from_64 = sum(abs(math.log2(size / 64)) for size in sizes)
    return from_64, math.prod(sizes), abs(config.num_warps - 4), config.num_stages


def _autotuners() -> Iterator[Any]:
    modules = [
        each for name, each in list(sys.modules.items()) if name.startswith(_KERNEL_PACKAGES)
    ]
    for module in modules:
        for kernel in vars(module).values():
            inner = kernel.fn if isinstance(kernel, triton.runtime.Heuristics) else kernel
            if isinstance(inner, triton.runtime.Autotuner):
                yield inner


def choose_scan_tiles(model: nn.Module) -> None:
    """Leave each of the autotuned kernels of such layers one config, so that none is searched."""
    kinds = {type(layer).__name__ for layer in model.modules()} & _LAUNCHERS.keys()
    for kind in kinds:
        importlib.import_module(_LAUNCHERS[kind])
    if "MambaMixer2" in kinds:
        _drop_racy_scan_configs()
    for kernel in _autotuners() if kinds else ():
        kernel.configs = [min(kernel.configs, key=_oddness)]


def accept_ungated_experts(post_init: Callable[[Any], None], moe: Any) -> None:
    """Complete a config of experts. vLLM's last step rejects ungated ones on other platforms."""
    try:
        post_init(moe)
    except NotImplementedError as error:
        if "is_act_and_mul=False" not in str(error):
            raise
