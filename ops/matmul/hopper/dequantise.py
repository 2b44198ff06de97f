"""How both Hopper kernels upcast codes to an MMA operand."""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_plugin.ops.matmul.formats.bits import field_ptx


@gluon.jit
def load_groups(scales_ptr, zeros_ptr, scale_row, chunk, L: gl.constexpr):
    """Load the scale and the zero point of each group in a chunk."""
    COUNT: gl.constexpr = 128 // L.group if L.group > 0 else 1
    groups = ()  # type: tuple
    for index in gl.static_range(COUNT):
        at = scale_row + gl.minimum(chunk * COUNT + index, L.groups - 1)
        scale = gl.load(scales_ptr + at)
        groups += ((scale,) if zeros_ptr is None else (scale, gl.load(zeros_ptr + at)),)
    return groups


@triton.constexpr_function
def _base(dtype):
    """Return the bits of 1024 or 128, whose mantissas count in ones."""
    return 0x6400 if dtype == gl.float16 else 0x4300


@gluon.jit
def biased_zero(group, dtype: gl.constexpr):
    """Upcast a group's zero point, plus `_base`."""
    zero = group[1].to(gl.int16) if len(group) > 1 else gl.full_like(group[0], 8, dtype=gl.int16)
    return (zero | _base(dtype)).to(dtype, bitcast=True)


@gluon.jit
def biased_plane(words, PLANE: gl.constexpr, dtype: gl.constexpr):
    """Upcast 32 neighbouring INT4 codes, plus `_base`. Less `biased_zero`, they are exact."""
    PTX: gl.constexpr = field_ptx(-4 * PLANE, 0xF, _base(dtype))
    return gl.inline_asm_elementwise(PTX, "=r,r", [words], gl.int16, True, 2).to(
        dtype, bitcast=True
    )


@triton.constexpr_function
def _eight_bytes_ptx(half, shift):
    """Write PTX in which prmt gives two bytes half of the result each, and extends their signs."""
    mask = (0x8000 | 0x7F << shift) * 0x10001
    return " ".join(
        f"prmt.b32 ${out}, ${4 + 2 * half + out // 2}, 0, {(0x9180, 0xB3A2)[out % 2]:#x}; "
        f"shl.b32 ${out}, ${out}, {shift}; and.b32 ${out}, ${out}, {mask:#x};"
        for out in range(4)
    )


@gluon.jit
def fp8_half(words, HALF: gl.constexpr, dtype: gl.constexpr):
    """Upcast the first or the last 8 codes of every 16. A thread must hold words in runs of 8."""
    PTX: gl.constexpr = _eight_bytes_ptx(HALF, 7 if dtype == gl.float16 else 4)
    bits = gl.inline_asm_elementwise(PTX, "=&r,=&r,=&r,=&r,r,r,r,r", [words], gl.int16, True, 8)
    bits = bits.to(dtype, bitcast=True)
    return bits * gl.full_like(bits, 2.0**8 if dtype == gl.float16 else 2.0**120)
