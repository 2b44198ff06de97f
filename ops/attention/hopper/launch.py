"""When the Gluon kernel can stand in for the portable one, and its launch."""

from collections.abc import Sequence
from typing import Any

import torch

from vllm_plugin.ops import interpreter
from vllm_plugin.ops.attention.kernel import Constants
from vllm_plugin.ops.gluon_fallback import triton_is_supported
from vllm_plugin.ops.runtime import Runtime

# Sizes of a key's two parts and of a value, each with the most keys in a turn that fit.
_HEADS = {(64, 0, 64): 128, (128, 0, 128): 128, (128, 64, 128): 128, (256, 0, 256): 64}
_LATENTS = {(512, 64, 512): 64}


def _has_form_for(constants: Constants) -> bool:
    sizes = constants.head_size, constants.rest_size, constants.value_size
    if constants.latent:
        return constants.rows <= 64 and constants.keys == _LATENTS.get(sizes)
    return constants.rows == 128 and 64 <= constants.keys <= _HEADS.get(sizes, 0)


def _can_copy(tensors: Sequence[torch.Tensor]) -> bool:
    """It copies 16-bit numbers, 16 bytes at a time. Triton notes only multiples of 16."""
    bits = 0
    for tensor in tensors:
        if tensor.element_size() != 2:
            return False
        bits |= tensor.data_ptr()
        for stride in tensor.stride()[:-1]:
            bits |= stride
    return bits % 16 == 0


def try_launch(
    runtime: Runtime,
    units: int,
    arguments: Sequence[Any],
    constants: Constants,
    copied: Sequence[torch.Tensor],
) -> bool:
    """False leaves the work to the portable kernel."""
    if runtime.limits.arch != "sm_90" or interpreter.is_on():
        return False
    if not (_has_form_for(constants) and _can_copy(copied) and triton_is_supported()):
        return False
    from vllm_plugin.ops.attention.hopper.kernel import OPTIONS, hopper_attention_kernel

    hopper_attention_kernel[(min(units, runtime.limits.multiprocessors),)](
        *arguments, constants, **OPTIONS, **runtime.launch_options
    )
    return True
