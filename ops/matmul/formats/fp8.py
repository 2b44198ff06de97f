"""FP8 weights: E4M3 codes, with an fp32 scale for each row or each block of 128 by 128."""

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
from vllm_plugin.ops.precision import widen
from vllm_plugin.ops.shapes import FP8

FP8_MAX = 448.0


def pack(
    codes: torch.Tensor, scales: torch.Tensor, *, fp8_inputs: bool, by_row: bool = False
) -> QuantisedWeight:
    """Make the weight. Unless `by_row` is set, 128 equal rows of block scales are stored once."""
    n, k = codes.shape[-2:]
    group = CHUNK if scales.shape[-1] > 1 else 0
    if group and not by_row:
        blocks = scales[..., ::CHUNK, :]
        if codes.is_meta or torch.equal(blocks.repeat_interleave(CHUNK, -2)[..., :n, :], scales):
            scales = blocks
    stored = codes.contiguous().view(torch.int16), scales.contiguous(), None
    return QuantisedWeight(FORMAT, k, group, *stored, make_semaphores(codes), fp8_inputs)


def quantise_to_fp8(
    weight: torch.Tensor, rows: int, group: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a matrix's codes and rows of scales, with one for each `rows` by `group`; 0 is all."""
    n, k = weight.shape
    rows, group = rows or n, group or k
    padded = F.pad(weight.float(), (0, -k % group, 0, -n % rows))
    blocks = padded.unflatten(1, (-1, group)).unflatten(0, (-1, rows))
    largest = blocks.abs().amax((1, 3)).clamp(min=1e-12)
    scales = (largest / FP8_MAX).repeat_interleave(rows, 0)[:n]
    # The codes come from the unpadded weight, so that the checkpoint check can follow them.
    divisors = scales if scales.shape[1] == 1 else scales.repeat_interleave(group, 1)[:, :k]
    return (weight.float() / divisors).clamp_(-FP8_MAX, FP8_MAX).to(FP8), scales


@triton.constexpr_function
def bytes_ptx(shift, mask):
    """Write PTX in which prmt gives each of a word's bytes one half of t, and extends its sign."""
    return (
        "{ .reg .b32 t; mov.b32 t, {$2, $2}; prmt.b32 t, t, 0, 0x9180; "
        f"shl.b32 t, t, {shift}; and.b32 t, t, {mask * 0x10001:#x}; "
        "mov.b32 {$0, $1}, t; }"
    )


@triton.jit
def upcast_e4m3(words, dtype: tl.constexpr, PACKED_PTX: tl.constexpr):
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
def _dequantise(
    words, scales_ptr, zeros_ptr, scale_row, chunk, dtype: tl.constexpr,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, PACKED_PTX: tl.constexpr,
):  # fmt: skip
    return upcast_e4m3(words, dtype, PACKED_PTX)


@triton.constexpr_function
def e4m3_ptx(half, shift):
    """Write PTX in which prmt gives two bytes half of the result each, and extends their signs."""
    mask = (0x8000 | 0x7F << shift) * 0x10001
    return " ".join(
        f"prmt.b32 ${out}, ${4 + 2 * half + out // 2}, 0, {(0x9180, 0xB3A2)[out % 2]:#x}; "
        f"shl.b32 ${out}, ${out}, {shift}; and.b32 ${out}, ${out}, {mask:#x};"
        for out in range(4)
    )


@triton.jit
def fp8_half(words, HALF: tl.constexpr, dtype: tl.constexpr):
    """Upcast the first or the last 8 codes of every 16. A thread must hold words in runs of 8."""
    PTX: tl.constexpr = e4m3_ptx(HALF, 7 if dtype == tl.float16 else 4)
    bits = tl.inline_asm_elementwise(PTX, "=&r,=&r,=&r,=&r,r,r,r,r", [words], tl.int16, True, 8)
    return bits.to(dtype, bitcast=True) * (2.0**8 if dtype == tl.float16 else 2.0**120)


@triton.jit
def _hopper_upcast(words, zero, PLANE: tl.constexpr, dtype: tl.constexpr):
    return fp8_half(words, PLANE, dtype)


class Fp8(WeightFormat):
    bits = 8
    dequantise = staticmethod(_dequantise)
    scales_accumulator = True
    e4m3 = True
    hopper_upcast = staticmethod(_hopper_upcast)
    samples: ClassVar = {"FP8 in blocks": {"group": CHUNK}, "FP8 by channel": {"group": 0}}

    def values(self, weight: QuantisedWeight) -> torch.Tensor:
        scales = weight.scales.repeat_interleave(weight.scale_rows, -2)[..., : weight.n, :]
        return widen(weight.codes.view(FP8)) * per_element(scales, weight.k, weight.group)

    def make_sample(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str, **options: Any
    ) -> tuple[QuantisedWeight, torch.Tensor]:
        (n, k), group = shape[-2:], options["group"]
        scales = sample_scales(shape, group, device) / 64
        if group:
            scales = scales[..., torch.arange(n, device=device) // CHUNK * CHUNK, :]
        codes = (torch.randn(shape, device=device) * 64).to(FP8)
        return pack(codes, scales, fp8_inputs=True), codes.double() * per_element(scales, k, group)


FORMAT = Fp8("fp8")
