"""The Gluon kernel's launcher, and the conditions under which it replaces the portable kernel."""

from collections.abc import Sequence
from typing import Any

import torch

from vllm_plugin.ops import interpreter
from vllm_plugin.ops.attention.kernel import Constants
from vllm_plugin.ops.gluon_fallback import triton_is_supported
from vllm_plugin.ops.runtime import Runtime

# For each (nope, rope, value) size, the largest BLOCK_N that fits.
_MAX_BLOCK_N = {(64, 0, 64): 128, (128, 0, 128): 128, (128, 64, 128): 128, (256, 0, 256): 64}
_MLA_BLOCK_N = {(512, 64, 512): 64}


def _supports_tile(constants: Constants) -> bool:
    sizes = constants.head_size, constants.rope_size, constants.value_size
    if constants.absorbed:
        return constants.block_m <= 64 and constants.block_n == _MLA_BLOCK_N.get(sizes)
    if sizes == (512, 0, 512):
        return constants.block_m == constants.block_n == 64
    return constants.block_m == 128 and 64 <= constants.block_n <= _MAX_BLOCK_N.get(sizes, 0)


def _can_copy_async(tensors: Sequence[torch.Tensor]) -> bool:
    """Return whether the tensors are 16-bit and aligned for cp.async of 16 bytes.

    Triton specialises pointers and strides only on being multiples of 16.
    """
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
    num_tiles: int,
    arguments: Sequence[Any],
    constants: Constants,
    copied: Sequence[torch.Tensor],
) -> bool:
    """Launch the Gluon kernel if it supports the call. False leaves it to the portable kernel."""
    if runtime.limits.arch != "sm_90" or interpreter.is_on():
        return False
    if not (_supports_tile(constants) and _can_copy_async(copied) and triton_is_supported()):
        return False
    from vllm_plugin.ops.attention.hopper.kernel import OPTIONS, hopper_attention_kernel

    hopper_attention_kernel[(min(num_tiles, runtime.limits.multiprocessors),)](
        *arguments, constants, **OPTIONS, **runtime.launch_options
    )
    return True
