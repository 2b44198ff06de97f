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
# Heads of these sizes are read in place, 16 bytes at a time, even if they do not fill their tiles.
MASKED_HEAD_SIZES = range(40, 128, 8)
# Of those, the ones that take a tile of 64 channels and a second of this many, not one of 128.
_TAILS = {72: 16, 80: 16, 88: 32, 96: 32}
_TMA_SIZES = (128, 0, 128), (128, 64, 128)  # (nope, rope, value), where an H200 gains by TMA


def holds_whole_rows(value_size: int) -> bool:
    """Return whether one accumulator has all of a row, as an LSE or a quantised output needs."""
    return value_size != 512 and value_size not in _TAILS


def _supports_tile(constants: Constants) -> bool:
    sizes = constants.head_size, constants.rope_size, constants.value_size
    if sizes[0] in MASKED_HEAD_SIZES and sizes == (sizes[0], 0, sizes[0]):
        sizes = constants.block_d, 0, constants.block_dv
    if constants.absorbed:
        return constants.block_m <= 64 and constants.block_n == _MLA_BLOCK_N.get(sizes)
    if sizes == (512, 0, 512):
        return constants.block_m == constants.block_n == 64
    return constants.block_m == 128 and 64 <= constants.block_n <= _MAX_BLOCK_N.get(sizes, 0)


def _can_copy_async(tensors: Sequence[torch.Tensor], strides_of_8: bool) -> bool:
    """Return whether the tensors are 16-bit and aligned for cp.async of 16 bytes.

    Triton specialises pointers and strides only on being multiples of 16. With `strides_of_8`, the
    kernel is told of less.
    """
    bits = 0
    for tensor in tensors:
        if tensor.element_size() != 2:
            return False
        bits |= tensor.data_ptr()
        for stride in tensor.stride()[:-1]:
            bits |= stride << strides_of_8
    return bits % 16 == 0


def _describe(cache: torch.Tensor, block_n: int) -> Any:
    """Make TMA's descriptor of a cache. What all heads share, as MLA's rope part, has one head."""
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    shape, strides = list(cache.shape), list(cache.stride())
    if not strides[2]:
        shape[2], strides[2] = 1, strides[1]
    box, layout = [1, block_n, 1, 64], NVMMASharedLayout(128, 16, rank=4)
    return TensorDescriptor(cache, shape, strides, box, layout)


def try_launch(
    runtime: Runtime,
    num_tiles: int,
    arguments: Sequence[Any],
    constants: Constants,
    q_parts: Sequence[torch.Tensor],
    k_parts: Sequence[torch.Tensor],
    v_cache: torch.Tensor,
) -> bool:
    """Launch the Gluon kernel if it supports the call. False leaves it to the portable kernel."""
    if runtime.limits.arch != "sm_90" or interpreter.is_on():
        return False
    copied = *q_parts, *k_parts, v_cache
    if not (_supports_tile(constants) and _can_copy_async(copied, constants.strides_of_8)):
        return False
    if not triton_is_supported():
        return False
    from vllm_plugin.ops.attention.hopper.kernel import OPTIONS, hopper_attention_kernel

    if tail := _TAILS.get(constants.head_size):
        constants = constants._replace(block_d=64, block_dv=64, block_d_tail=tail)
    descriptors = [None] * 3
    sizes = constants.head_size, constants.rope_size, constants.value_size
    # A copy for each of a step's smaller blocks would be slower than cp.async.
    if sizes in _TMA_SIZES and constants.block_size % constants.block_n == 0 and len(v_cache):
        constants = constants._replace(tma=True)
        caches = k_parts[0], k_parts[1] if constants.rope_size else None, v_cache
        descriptors = [c if c is None else _describe(c, constants.block_n) for c in caches]
    hopper_attention_kernel[(min(num_tiles, runtime.limits.multiprocessors),)](
        *arguments, *descriptors, constants, **OPTIONS, **runtime.launch_options
    )
    return True
