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


@gluon.jit
def _prefetch_line(ptrs):
    PTX: gl.constexpr = "{ prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
    gl.inline_asm_elementwise(PTX, "=r,l", [ptrs.to(gl.int64)], gl.int32, False, 1)


@gluon.jit
def prefetch_groups(scales_ptr, zeros_ptr, expert, row, first, last, L: gl.constexpr):
    """Prefetch to L2 what `load_groups` will read of each weight row, from chunk `first` to `last`.

    Loading it one K step ahead is too late to hide a memory read.
    """
    EACH: gl.constexpr = 128 // L.group if L.group > 0 else 0
    STRIDE: gl.constexpr = 8 if L.e2m1 else 16
    row = row // L.scale_rows + expert * (L.expert_scales // L.groups)
    for group in range(first * EACH, gl.maximum(gl.minimum(last * EACH, L.groups), 1), STRIDE):
        _prefetch_line(scales_ptr + row * L.groups + group)
        if not L.fp8 and zeros_ptr is not None:
            _prefetch_line(zeros_ptr + row * L.groups + group)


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
def e2m1_ptx(plane):
    """Write PTX in which a multiplication copies each code to bf16's sign and to bits 6 to 9."""
    low = 4 * (plane % 2)
    return (
        f"shr.b32 $0, $1, {8 * (plane // 2)}; and.b32 $0, $0, {0xF000F << low:#x}; "
        f"mul.lo.u32 $0, $0, {0x1040 >> low:#x}; and.b32 $0, $0, 0x81c081c0;"
    )


@gluon.jit
def e2m1_plane(words, PLANE: gl.constexpr):
    """Upcast 32 neighbouring E2M1 codes to bf16. Multiplying corrects the exponent's bias."""
    bits = gl.inline_asm_elementwise(e2m1_ptx(PLANE), "=r,r", [words], gl.int16, True, 2)
    bits = bits.to(gl.bfloat16, bitcast=True)
    return bits * gl.full_like(bits, 2.0**126)


@gluon.jit
def e2m1_scale(exponents, PLANE: gl.constexpr, dtype: gl.constexpr):
    """Return a plane's scale in bf16 or fp32, from the word that has a chunk's four exponents."""
    exponent = exponents >> 8 * PLANE & 0xFF
    bits = (exponent << 23) if dtype == gl.float32 else (exponent << 7).to(gl.int16)
    return bits.to(dtype, bitcast=True)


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
