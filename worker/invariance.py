"""The one thing that batch invariance asks of the chip, checked at start-up."""

import torch

from vllm_plugin.errors import USE_STOCK, UnsupportedError
from vllm_plugin.ops.matmul.invariant import tiles_agree
from vllm_plugin.ops.runtime import runtime_for


def check_invariance(dtype: torch.dtype, device: torch.device) -> None:
    runtime = runtime_for("device", torch.empty(0, device=device))
    if runtime.invariant and not tiles_agree(runtime, dtype, device):
        raise UnsupportedError(
            f"vllm-triton-platform does not support VLLM_BATCH_INVARIANT=1 in {dtype} on "
            f"{runtime.limits.arch}, whose matmuls round differently from tile to tile. "
            f"Unset it, or {USE_STOCK}."
        )
