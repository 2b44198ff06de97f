"""FP8 (e4m3) numbers. Kernels see them as bytes, so that chips without the type can use them too.

A stored number times its scale is the value. Attention multiplies in fp16 even for a bf16
model, since the chip upcasts two numbers to fp16 in one instruction, and to bf16 only slowly.
"""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops import interpreter
from vllm_plugin.ops.checks import check_tensor
from vllm_plugin.ops.shapes import FP8

Scale = torch.Tensor | float | None

_INTERPRETED = tl.constexpr(interpreter.is_on())

# Of two pairs, it puts the first numbers in one half of a register and the second in the other.
_UPCAST = (
    "{ .reg .b32 sorted; .reg .b16 first, second; prmt.b32 sorted, $1, 0, 0x3120; "
    "mov.b32 {first, second}, sorted; cvt.rn.f16x2.e4m3x2 $0, %s; }"
)
_UPCAST_FIRST, _UPCAST_SECOND = tl.constexpr(_UPCAST % "first"), tl.constexpr(_UPCAST % "second")


def as_stored(cache: torch.Tensor) -> torch.Tensor:
    """View an FP8 tensor as bytes, and leave any other as it is."""
    return cache.view(torch.uint8) if cache.dtype == FP8 else cache


def can_read_pairs(cache: torch.Tensor, dtype: torch.dtype) -> bool:
    """Say whether `upcast_half` can serve. Shared memory transposes 16-bit numbers, not bytes."""
    if cache.dtype != FP8 or dtype.itemsize != 2 or cache.shape[3] <= 16:
        return False
    return not any(each % 2 for each in (cache.data_ptr(), cache.shape[3], *cache.stride()[:3]))


def scale_for(cache: torch.Tensor, name: str, scale: Scale) -> Scale:
    """Check a cache's scale and return it for a kernel, or None if the cache is not quantised."""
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
    """Round to FP8's bits, to nearest with ties to even. It saturates at 448."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # whose last bit is 2**-9
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def store_cached(ptrs, values, mask, scale):
    """Store values in a KV cache, quantised to FP8 if it has a scale."""
    if scale is None:
        tl.store(ptrs, values, mask)
    else:
        tl.store(ptrs, _encode(values.to(tl.float32) / load_scale(scale)), mask)


@triton.jit
def scale_to_fit(largest):
    """Return the scale that takes an absolute maximum to FP8's largest number."""
    return tl.maximum(largest, 1e-12) / 448.0


@triton.jit
def to_codes(values, scale):
    """Quantise to FP8 bytes. The chip must have the type."""
    if _INTERPRETED:
        codes = _encode(values / scale)
    else:
        codes = (values * (1.0 / scale)).to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    return codes


@triton.jit
def upcast_fp8(stored, dtype: tl.constexpr, NATIVE: tl.constexpr):
    """Upcast a cache's numbers to `dtype`, without their scale. Every FP8 number is exact there."""
    if stored.dtype != tl.uint8:
        values = stored
    elif NATIVE:
        values = stored.to(tl.float8e4nv, bitcast=True).to(dtype)
    else:
        bits = stored.to(tl.uint16)
        bits = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16)
        values = (bits.to(tl.float16, bitcast=True) * 256.0).to(dtype)
    return values


@triton.jit
def upcast_half(pairs, HALF: tl.constexpr, NATIVE: tl.constexpr):
    """Upcast the first or the second FP8 number of each 16 bits to fp16."""
    if NATIVE:
        values = tl.inline_asm_elementwise(
            _UPCAST_SECOND if HALF else _UPCAST_FIRST, "=r,r", [pairs], tl.float16, True, pack=2
        )
    else:
        values = upcast_fp8((pairs >> 8 * HALF).to(tl.uint8), tl.float16, False)
    return values


@triton.jit
def fit_to_fp16(q):
    """Convert a tuple of bf16 tiles to fp16, and return the power of two that divided each row."""
    largest = tl.max(tl.abs(q[0].to(tl.float32)), axis=1)
    if len(q) > 1:
        largest = tl.maximum(largest, tl.max(tl.abs(q[1].to(tl.float32)), axis=1))
    # It takes a row's largest number to between 2**14 and 2**15.
    exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - 14, 1)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
    fitted = ()
    for part in tl.static_range(len(q)):
        fitted += ((q[part].to(tl.float32) * inverse).to(tl.float16),)  # type: ignore[assignment]
    return fitted, (exponent << 23).to(tl.float32, bitcast=True)
