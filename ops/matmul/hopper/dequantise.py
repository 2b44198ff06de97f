"""How both Hopper kernels upcast codes to an MMA operand."""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_plugin.ops.matmul.formats.bits import field_ptx
from vllm_plugin.ops.matmul.formats.nvfp4 import tiny_codes


@gluon.jit
def load_groups(scales_ptr, aux_ptr, scale_row, chunk, L: gl.constexpr):
    """Load the scale and the zero point of each group in a chunk."""
    COUNT: gl.constexpr = 128 // L.group if L.group > 0 else 1
    groups = ()  # type: tuple
    for index in gl.static_range(COUNT):
        at = scale_row + gl.minimum(chunk * COUNT + index, L.groups - 1)
        scale = gl.load(scales_ptr + at)
        groups += ((scale, gl.load(aux_ptr + at)) if L.zeros else (scale,),)
    return groups


@gluon.jit
def load_row_scales(aux_ptr, expert, weight_row, L: gl.constexpr):
    """Load what multiplies the sums of NVFP4's rows, which `scaled_plane` leaves too small."""
    return gl.load(aux_ptr + expert * L.weight_rows + weight_row) * 128.0


@gluon.jit
def _prefetch_line(ptrs):
    PTX: gl.constexpr = "{ prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
    gl.inline_asm_elementwise(PTX, "=r,l", [ptrs.to(gl.int64)], gl.int32, False, 1)


@gluon.jit
def prefetch_groups(scales_ptr, aux_ptr, expert, row, first, last, L: gl.constexpr):
    """Prefetch to L2 what `load_groups` will read of each weight row, from chunk `first` to `last`.

    Loading it one K step ahead is too late to hide a memory read.
    """
    EACH: gl.constexpr = 128 // L.group if L.group > 0 else 0
    STRIDE: gl.constexpr = L.scales_in_sector
    row = row // L.scale_rows + expert * (L.expert_scales // L.groups)
    for group in range(first * EACH, gl.maximum(gl.minimum(last * EACH, L.groups), 1), STRIDE):
        _prefetch_line(scales_ptr + row * L.groups + group)
        if L.zeros:
            _prefetch_line(aux_ptr + row * L.groups + group)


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
def _biased_field(words, SHIFT: gl.constexpr, MASK: gl.constexpr, dtype: gl.constexpr):
    PTX: gl.constexpr = field_ptx(SHIFT, MASK, _base(dtype))
    bits = gl.inline_asm_elementwise(PTX, "=r,r", [words], gl.int16, True, 2)
    return bits.to(dtype, bitcast=True)


@gluon.jit
def biased_plane(words, PLANE: gl.constexpr, dtype: gl.constexpr):
    """Upcast 32 neighbouring INT4 codes, plus `_base`. Less `biased_zero`, they are exact."""
    return _biased_field(words, -4 * PLANE, 0xF, dtype)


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


@triton.constexpr_function
def e5m3_ptx(is_fp16):
    """Write PTX that rotates a word, and keeps an E5M3 number in each half."""
    mask, ones = (0x7F80, 0) if is_fp16 else (0x0FF0, 0x7000)
    return (
        "{ .reg .b32 t; shf.r.wrap.b32 t, $2, $2, $3; "
        f"lop3.b32 t, t, {mask * 0x10001:#x}, {ones * 0x10001:#x}, 0xea; mov.b32 {{$0, $1}}, t; }}"
    )


@gluon.jit
def _huge_e5m3_scale(eight_scales, column, PLANE: gl.constexpr, dtype: gl.constexpr):
    """Upcast the NVFP4 scale of each column of a plane, times 2 ** 7 in fp16 or 2 ** 119 in bf16.

    A thread's columns share one or two scales, and two planes share the PTX, so few copies remain.
    """
    IS_FP16: gl.constexpr = dtype == gl.float16
    four = (eight_scales >> 32 * (PLANE // 2)).to(gl.int32)
    four, rotation = gl.broadcast(four, ((column & 16) >> 1) + (25 if IS_FP16 else 28))
    pair = gl.inline_asm_elementwise(
        e5m3_ptx(IS_FP16), "=h,=h,r,r", [four, rotation], (gl.int16, gl.int16), True, 1
    )
    return pair[PLANE % 2].to(dtype, bitcast=True)


@gluon.jit
def e8m0_scale(exponents, byte, dtype: gl.constexpr):
    """Return a scale in bf16 or fp32, from the word that has a chunk's four exponents."""
    exponent = exponents >> 8 * byte & 0xFF
    bits = (exponent << 23) if dtype == gl.float32 else (exponent << 7).to(gl.int16)
    return bits.to(dtype, bitcast=True)


@triton.constexpr_function
def e4m3_ptx(half, shift):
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
    PTX: gl.constexpr = e4m3_ptx(HALF, 7 if dtype == gl.float16 else 4)
    bits = gl.inline_asm_elementwise(PTX, "=&r,=&r,=&r,=&r,r,r,r,r", [words], gl.int16, True, 8)
    bits = bits.to(dtype, bitcast=True)
    return bits * gl.full_like(bits, 2.0**8 if dtype == gl.float16 else 2.0**120)


@triton.constexpr_function
def spread_bytes_ptx(half):
    """Write PTX that puts each of eight bytes in the low bits of a half of a register."""
    return " ".join(
        f"prmt.b32 ${out}, ${4 + 2 * half + out // 2}, 0, {(0x4140, 0x4342)[out % 2]:#x};"
        for out in range(4)
    )


@gluon.jit
def int8_half(words, HALF: gl.constexpr, dtype: gl.constexpr):
    """Upcast INT8 codes as `fp8_half` does FP8 ones: a code's low seven bits, less its eighth."""
    spread = gl.inline_asm_elementwise(
        spread_bytes_ptx(HALF), "=&r,=&r,=&r,=&r,r,r,r,r", [words], gl.int16, True, 8
    )
    return _biased_field(spread, 0, 0x7F, dtype) - _biased_field(spread, 0, 0x80, dtype)


@gluon.jit
def _grouped_int8_half(words, column, groups, HALF: gl.constexpr, dtype: gl.constexpr):
    """Dequantise half of a chunk. Each group has an equal run of its 64 columns."""
    codes = int8_half(words, HALF, dtype)
    fields = ()  # type: tuple
    for field in gl.static_range(len(groups[0])):
        number = groups[0][field].to(gl.float32).to(dtype)
        for index in gl.static_range(1, len(groups)):
            other = groups[index][field].to(gl.float32).to(dtype)
            number = gl.where(column // (64 // len(groups)) == index, other, number)
        fields += (number,)
    return (codes - fields[1] if len(fields) > 1 else codes) * fields[0]


@gluon.jit
def scaled_plane(words, column, groups, PLANE: gl.constexpr, dtype: gl.constexpr, L: gl.constexpr):
    """Dequantise a plane, or a half of eight-bit codes, with its scales.

    `column` counts along the words, and `groups` are in their layout. NVFP4 needs no multiplication
    for its exponent's bias. It comes out exact, but divided by 128.
    """
    if L.format == "nvfp4":
        scale = _huge_e5m3_scale(groups[0][0], column, PLANE, dtype)
        values = tiny_codes(words, PLANE, dtype, True) * scale
    elif L.format == "mxfp4":
        values = e2m1_plane(words, PLANE) * e8m0_scale(groups[0][0], PLANE, dtype)
    elif L.format == "mxfp8":
        values = fp8_half(words, PLANE, dtype) * e8m0_scale(groups[0][0], column >> 4, dtype)
    elif L.format == "grouped_int8":
        values = _grouped_int8_half(words, column, groups, PLANE, dtype)
    else:
        group = groups[PLANE * len(groups) // 4]
        codes = biased_plane(words, PLANE, dtype) - biased_zero(group, dtype)
        values = codes * group[0].to(dtype)
    return values
