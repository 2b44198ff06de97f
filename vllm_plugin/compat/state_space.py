"""What vLLM does for Mamba2 and its hybrids only on its built-in platforms."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

from torch import nn
from vllm.platforms import current_platform


def drop_racy_scan_configs(model: nn.Module) -> None:
    """Keep the autotuner of Mamba2's scan from the configs that Triton miscompiles on sm_90.

    Those write NaN. vLLM knows which they are, but drops them only if `is_cuda()`.
    """
    if not any(type(layer).__name__ == "MambaMixer2" for layer in model.modules()):
        return
    from vllm.model_executor.layers.mamba.ops import ssd_chunk_scan as scan

    as_cuda = SimpleNamespace(
        is_cuda=lambda: True, is_device_capability=current_platform.is_device_capability
    )
    kernel = scan._chunk_scan_fwd_kernel
    with mock.patch.object(scan, "current_platform", as_cuda):
        kernel.configs = scan._drop_racy_wgmma_configs(kernel.configs)


def accept_ungated_experts(post_init: Callable[[Any], None], moe: Any) -> None:
    """Complete a config of experts. vLLM's last step rejects ungated ones on other platforms."""
    try:
        post_init(moe)
    except NotImplementedError as error:
        if "is_act_and_mul=False" not in str(error):
            raise
