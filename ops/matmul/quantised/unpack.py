"""Upcasts codes to an MMA operand by moving bits, since a GPU's conversions are too slow.

With PACKED_PTX, inline PTX does to both halves of a register what the portable code does to one.
"""

import triton
import triton.language as tl

from vllm_plugin.ops import interpreter
from vllm_plugin.ops.limits import DeviceLimits


def has_packed_ptx(limits: DeviceLimits) -> bool:
    """Say whether kernels for this device can hold inline PTX."""
    return limits.arch.startswith("sm_") and not interpreter.is_on()


@triton.constexpr_function
def field_ptx(shift, mask, ones):
    move = f"shl.b32 $0, $1, {shift}" if shift >= 0 else f"shr.b32 $0, $1, {-shift}"
    return f"{move}; lop3.b32 $0, $0, {mask * 0x10001:#x}, {ones * 0x10001:#x}, 0xea;"


@triton.constexpr_function
def bytes_ptx(shift, mask):
    """Write PTX in which prmt gives each of a word's bytes one half of t, and extends its sign."""
    return (
        "{ .reg .b32 t; mov.b32 t, {$2, $2}; prmt.b32 t, t, 0, 0x9180; "
        f"shl.b32 t, t, {shift}; and.b32 t, t, {mask * 0x10001:#x}; "
        "mov.b32 {$0, $1}, t; }"
    )


@triton.jit
def _field(
    words, SHIFT: tl.constexpr, MASK: tl.constexpr, ONES: tl.constexpr, PACKED_PTX: tl.constexpr
):
    """Compute words << SHIFT & MASK | ONES. MASK must drop the bits that the shift brings in."""
    if PACKED_PTX:
        PTX: tl.constexpr = field_ptx(SHIFT, MASK, ONES)
        bits = tl.inline_asm_elementwise(PTX, "=r,r", [words], tl.int16, is_pure=True, pack=2)
    elif SHIFT >= 0:
        bits = (words.to(tl.int32) << SHIFT & MASK | ONES).to(tl.int16)
    else:
        bits = (words.to(tl.int32) >> -SHIFT & MASK | ONES).to(tl.int16)
    return bits


@triton.jit
def upcast_fp8(words, dtype: tl.constexpr, PACKED_PTX: tl.constexpr):
    """Upcast [BLOCK_N, 64] words to [BLOCK_N, 128]. Multiplying corrects the exponent's bias."""
    NARROW: tl.constexpr = tl.float16 if dtype == tl.float16 else tl.bfloat16
    SHIFT: tl.constexpr = 7 if dtype == tl.float16 else 4
    MASK: tl.constexpr = 0x8000 | 0x7F << SHIFT
    if PACKED_PTX:
        PTX: tl.constexpr = bytes_ptx(SHIFT, MASK)
        even, odd = tl.inline_asm_elementwise(
            PTX, "=h,=h,h", [words], (tl.int16, tl.int16), is_pure=True, pack=1
        )
    else:
        even = (words.to(tl.int32) << 24 >> 24 << SHIFT & MASK).to(tl.int16)
        odd = (words.to(tl.int32) >> 8 << SHIFT & MASK).to(tl.int16)
    bits = tl.reshape(tl.join(even, odd), [words.shape[0], 128])
    rebias = tl.full([1, 1], 2.0**8 if dtype == tl.float16 else 2.0**120, NARROW)
    return (bits.to(NARROW, bitcast=True) * rebias).to(dtype)


@triton.jit
def _dequantise_plane(
    words, scales_ptr, zeros_ptr, at, dtype: tl.constexpr,
    PLANE: tl.constexpr, KIND: tl.constexpr, PACKED_PTX: tl.constexpr,
):  # fmt: skip
    scale = tl.load(scales_ptr + at)  # [COLUMNS, 1]
    if KIND == "mxfp4":
        bits = _field(words, 6 - 4 * PLANE, 0x01C0, 0, PACKED_PTX)
        bits |= _field(words, 12 - 4 * PLANE, 0x8000, 0, PACKED_PTX)
        values = bits.to(tl.bfloat16, bitcast=True) * tl.full([1, 1], 2.0**126, tl.bfloat16)
        scale = (scale.to(tl.int16) << 7).to(tl.bfloat16, bitcast=True)
    else:
        # The bits of 1024 or 128, whose mantissas count in ones.
        NARROW: tl.constexpr = tl.float16 if dtype == tl.float16 else tl.bfloat16
        BASE: tl.constexpr = 0x6400 if dtype == tl.float16 else 0x4300
        zero = tl.full([1, 1], 8, tl.uint8) if zeros_ptr is None else tl.load(zeros_ptr + at)
        values = _field(words, -4 * PLANE, 0xF, BASE, PACKED_PTX).to(NARROW, bitcast=True)
        values -= (zero.to(tl.int16) | BASE).to(NARROW, bitcast=True)
    return values.to(dtype) * scale.to(dtype)


@triton.jit
def dequantise_4bit(
    words, scales_ptr, zeros_ptr, scale_row, chunk, dtype: tl.constexpr,
    KIND: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr, PACKED_PTX: tl.constexpr,
):  # fmt: skip
    """Dequantise [BLOCK_N, 32] words to [BLOCK_N, 128]. Each value stays in its thread."""
    planes = ()  # type: tuple
    for plane in tl.static_range(4):
        at = scale_row
        if GROUP > 0:
            at += tl.minimum(chunk * (128 // GROUP) + plane * 32 // GROUP, GROUPS - 1)
        planes += (
            _dequantise_plane(words, scales_ptr, zeros_ptr, at, dtype, plane, KIND, PACKED_PTX),
        )
    joined = tl.join(tl.join(planes[0], planes[2]), tl.join(planes[1], planes[3]))
    return tl.reshape(tl.permute(joined, [0, 2, 3, 1]), [words.shape[0], 128])
