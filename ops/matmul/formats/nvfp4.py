"""NVFP4 weights: E2M1 codes, with an E4M3 scale for each 16 and an fp32 scale for each row.

Both kinds of numbers are stored so that few instructions upcast them, since those bound a GEMV:

- A word has a code of each plane, as in `bits.py`, but three are spread out as bf16 needs them.
- A group's scale is the unsigned E5M3 number that is 128 times as large, and so never subnormal.
  A scale's minus sign, or its being zero, goes into its group's codes.
"""

import functools
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from vllm_plugin.ops.matmul.formats.base import (
    CHUNK,
    QuantisedWeight,
    WeightFormat,
    make_semaphores,
    per_element,
    sample_scales,
)
from vllm_plugin.ops.matmul.formats.bits import e2m1_values, join_planes, spread_groups
from vllm_plugin.ops.shapes import FP8

NVFP4_GROUP = 16
_E5M3_FACTOR = 128
# For each plane, the places in a word of a code's four bits, from its mantissa to its sign.
_PLACES = (6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 14, 10, 11)


def _pack_words(codes: torch.Tensor) -> torch.Tensor:
    planes = F.pad(codes, (0, -codes.shape[-1] % CHUNK)).unflatten(-1, (-1, 4, CHUNK // 4))
    fields = (
        (planes[..., plane, :] >> bit & 1).short() << place
        for plane, places in enumerate(_PLACES)
        for bit, place in enumerate(places)
    )
    return functools.reduce(torch.bitwise_or, fields).flatten(-2).contiguous()


def _unpack_words(words: torch.Tensor, k: int) -> torch.Tensor:
    chunks = words.unflatten(-1, (-1, CHUNK // 4))
    planes = [
        functools.reduce(torch.bitwise_or, ((chunks >> at & 1) << bit for bit, at in enumerate(of)))
        for of in _PLACES
    ]
    return torch.cat(planes, -1).flatten(-2)[..., :k]


def pack(codes: torch.Tensor, scales: torch.Tensor, row_scales: torch.Tensor) -> QuantisedWeight:
    """Make the weight from one code in each byte. Scales are padded to whole chunks too."""
    k, numbers = codes.shape[-1], scales.to(torch.float16)
    groups = F.pad(codes, (0, -k % NVFP4_GROUP)).unflatten(-1, (-1, NVFP4_GROUP))
    groups = (groups ^ (numbers < 0).byte()[..., None] << 3) * (numbers != 0)[..., None]
    e5m3 = ((numbers * _E5M3_FACTOR).view(torch.int16) >> 7).byte()
    e5m3 = F.pad(e5m3, (0, -e5m3.shape[-1] % (CHUNK // NVFP4_GROUP)))
    stored = _pack_words(groups.flatten(-2)), e5m3.contiguous(), None, make_semaphores(codes)
    return QuantisedWeight(FORMAT, k, NVFP4_GROUP, *stored, row_scales=row_scales.contiguous())


@triton.constexpr_function
def codes_ptx(plane, is_fp16):
    """Write the PTX of `tiny_codes`, for both halves of a register."""
    move = f"shl.b32 $0, $1, {3 * plane};"
    if plane == 3:
        move = "shr.b32 $0, $1, 10; and.b32 $0, $0, 0x1b001b; mul.lo.u32 $0, $0, 0x4108;"
    to_fp16 = " mul.lo.u32 $0, $0, 9; and.b32 $0, $0, 0x8e008e00;" if is_fp16 else ""
    return f"{move} and.b32 $0, $0, 0x81c081c0;{to_fp16}"


@triton.jit
def tiny_codes(words, PLANE: tl.constexpr, dtype: tl.constexpr, PACKED_PTX: tl.constexpr):
    """Upcast a plane's codes, divided by 2 ** 14 in fp16 and by 2 ** 126 in bf16.

    Each multiplication adds shifted copies of the bits, no two of which overlap.
    """
    if PACKED_PTX:
        PTX: tl.constexpr = codes_ptx(PLANE, dtype == tl.float16)
        bits = tl.inline_asm_elementwise(PTX, "=r,r", [words], tl.int16, is_pure=True, pack=2)
    else:
        wide = words.to(tl.int32)
        wide = ((wide >> 10 & 0x1B) * 0x4108 if PLANE == 3 else wide << 3 * PLANE) & 0x81C0
        bits = (wide * 9 & 0x8E00 if dtype == tl.float16 else wide).to(tl.int16)
    return bits.to(dtype, bitcast=True)


@triton.jit
def _upcast_scale(four_scales, BYTE: tl.constexpr, dtype: tl.constexpr):
    """Upcast one of an int32's scales. Multiplying corrects the exponent's bias."""
    byte = four_scales >> 8 * BYTE & 0xFF
    NARROW: tl.constexpr = tl.float16 if dtype == tl.float16 else tl.bfloat16
    bits = (byte << (7 if dtype == tl.float16 else 4)).to(tl.int16)
    rebias = tl.full([1, 1], 2.0**-7 if dtype == tl.float16 else 2.0**105, NARROW)
    return (bits.to(NARROW, bitcast=True) * rebias).to(dtype)


@triton.jit
def _dequantise(
    words, scales_ptr, zeros_ptr, scale_row, chunk, dtype: tl.constexpr,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, PACKED_PTX: tl.constexpr,
):  # fmt: skip
    """A code times its scale is exact in fp16 and bf16. The kernel applies the row's scale."""
    NARROW: tl.constexpr = tl.float16 if dtype == tl.float16 else tl.bfloat16
    rebias = tl.full([1, 1], 2.0**14 if dtype == tl.float16 else 2.0**126, NARROW)
    four_ptrs = (scales_ptr + scale_row + chunk * 8).to(tl.pointer_type(tl.int32))
    planes = ()  # type: tuple
    for half in tl.static_range(2):
        four = tl.load(four_ptrs + half)  # [BLOCK_N, 1]
        for plane in tl.static_range(2):
            pair = _upcast_scale(four, 2 * plane, dtype), _upcast_scale(four, 2 * plane + 1, dtype)
            values = tiny_codes(words, 2 * half + plane, NARROW, PACKED_PTX) * rebias
            planes += (values.to(dtype) * spread_groups(pair, 32),)
    return join_planes(planes)


@triton.constexpr_function
def e5m3_ptx(is_fp16):
    """Write PTX that rotates a word, and keeps an E5M3 number in each half."""
    mask, ones = (0x7F80, 0) if is_fp16 else (0x0FF0, 0x7000)
    return (
        "{ .reg .b32 t; shf.r.wrap.b32 t, $2, $2, $3; "
        f"lop3.b32 t, t, {mask * 0x10001:#x}, {ones * 0x10001:#x}, 0xea; mov.b32 {{$0, $1}}, t; }}"
    )


@triton.jit
def _huge_e5m3_scale(eight_scales, column, PLANE: tl.constexpr, dtype: tl.constexpr):
    """Upcast the scale of each column of a plane, times 2 ** 7 in fp16 or 2 ** 119 in bf16.

    A thread's columns share one or two scales, and two planes share the PTX, so few copies remain.
    """
    IS_FP16: tl.constexpr = dtype == tl.float16
    four = (eight_scales >> 32 * (PLANE // 2)).to(tl.int32)
    four, rotation = tl.broadcast(four, ((column & 16) >> 1) + (25 if IS_FP16 else 28))
    pair = tl.inline_asm_elementwise(
        e5m3_ptx(IS_FP16), "=h,=h,r,r", [four, rotation], (tl.int16, tl.int16), True, 1
    )
    return pair[PLANE % 2].to(dtype, bitcast=True)


@triton.jit
def _hopper_dequantise(words, column, groups, PLANE: tl.constexpr, dtype: tl.constexpr):
    """Dequantise a plane exactly, but divided by 128, so that no bias needs correcting."""
    scale = _huge_e5m3_scale(groups[0][0], column, PLANE, dtype)
    return tiny_codes(words, PLANE, dtype, True) * scale


class Nvfp4(WeightFormat):
    bits = 4
    dequantise = staticmethod(_dequantise)
    hopper_dequantise = staticmethod(_hopper_dequantise)
    hopper_row_factor = 128.0
    hopper_min_block_m = 32  # The tile of 16 spills with Triton 3.8.
    chunk_scales = torch.int64
    samples: ClassVar = {"NVFP4": {}}

    def values(self, weight: QuantisedWeight) -> torch.Tensor:
        assert weight.row_scales is not None
        by_group = (weight.scales.short() << 7).view(torch.float16) / _E5M3_FACTOR
        scales = per_element(by_group, weight.k, NVFP4_GROUP)
        return e2m1_values(_unpack_words(weight.codes, weight.k)) * scales * weight.row_scales

    def make_sample(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str, **options: Any
    ) -> tuple[QuantisedWeight, torch.Tensor]:
        codes = torch.randint(16, shape, dtype=torch.uint8, device=device)
        scales = (sample_scales(shape, NVFP4_GROUP, device) * shape[-1] ** 0.5 * 256).to(FP8)
        row_scales = sample_scales(shape, 0, device) / (3 * 256)
        values = e2m1_values(codes) * per_element(scales, shape[-1], NVFP4_GROUP) * row_scales
        return pack(codes, scales, row_scales), values


FORMAT = Nvfp4("nvfp4")
