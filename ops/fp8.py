"""FP8 (e4m3) caches. Kernels see them as bytes, so that chips without the type can use them too.

A stored number times the cache's scale is the value.
"""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.checks import check_tensor
from vllm_plugin.ops.shapes import FP8

Scale = torch.Tensor | float | None


def as_stored(cache: torch.Tensor) -> torch.Tensor:
    return cache.view(torch.uint8) if cache.dtype == FP8 else cache


def scale_for(cache: torch.Tensor, name: str, scale: Scale) -> Scale:
    """The kernel's argument: None for a cache that is not quantised."""
    if cache.dtype != FP8:
        return None
    if isinstance(scale, torch.Tensor):
        check_tensor(name, scale.reshape(-1), (1,), (torch.float32,), cache.device)
        return scale
    if scale is not None and not scale > 0:
        raise ValueError(f"{name} must be positive, not {scale}")
    return float(scale or 1)


@triton.jit
def load_scale(scale):
    return tl.load(scale) if isinstance(scale, tl.tensor) and scale.dtype.is_ptr() else scale


@triton.jit
def _encode(x):
    """To nearest, ties to even. What is too large becomes the largest number, 448."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # whose last bit is 2**-9
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def store_cached(ptrs, values, mask, scale):
    if scale is None:
        tl.store(ptrs, values, mask)
    else:
        tl.store(ptrs, _encode(values.to(tl.float32) / load_scale(scale)), mask)


@triton.jit
def widen(stored, dtype: tl.constexpr, NATIVE: tl.constexpr):
    """A cache's numbers in `dtype`, without their scale. Every FP8 number is exact there."""
    if stored.dtype != tl.uint8:
        values = stored
    elif NATIVE:
        values = stored.to(tl.float8e4nv, bitcast=True).to(dtype)
    else:
        bits = stored.to(tl.uint16)
        bits = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16)
        values = (bits.to(tl.float16, bitcast=True) * 256.0).to(dtype)
    return values
