"""INT8 weights with an fp32 scale for each row. Integer tensor cores take their codes as is."""

from typing import Any, ClassVar

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.matmul.formats.base import (
    QuantisedWeight,
    WeightFormat,
    make_semaphores,
    sample_scales,
)
from vllm_plugin.ops.matmul.formats.bits import biased_field, extract_field
from vllm_plugin.ops.precision import widen


def pack(codes: torch.Tensor, scales: torch.Tensor, *, int8_inputs: bool) -> QuantisedWeight:
    """Make the weight. The codes stay in their order."""
    stored = codes.contiguous().view(torch.int16), scales.contiguous(), None, make_semaphores(codes)
    return QuantisedWeight(FORMAT, codes.shape[-1], 0, *stored, int8_inputs=int8_inputs)


@triton.jit
def upcast_int8(words, dtype: tl.constexpr, PACKED_PTX: tl.constexpr):
    """Upcast [BLOCK_N, 64] words to [BLOCK_N, 128]: a code's low seven bits, less its eighth."""
    NARROW: tl.constexpr = tl.float16 if dtype == tl.float16 else tl.bfloat16
    # The bits of 1024 or 128, whose mantissas count in ones. In bf16, the eighth makes 256 of it.
    BASE: tl.constexpr = 0x6400 if dtype == tl.float16 else 0x4300
    halves = ()  # type: tuple
    for byte in tl.static_range(2):
        low = extract_field(words, -8 * byte, 0x7F, BASE, PACKED_PTX).to(NARROW, bitcast=True)
        sign = extract_field(words, -8 * byte, 0x80, BASE, PACKED_PTX).to(NARROW, bitcast=True)
        halves += (low - sign,)
    return tl.reshape(tl.join(halves[0], halves[1]), [words.shape[0], 128]).to(dtype)


@triton.jit
def _dequantise(
    words, scales_ptr, zeros_ptr, scale_row, chunk, dtype: tl.constexpr,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, PACKED_PTX: tl.constexpr,
):  # fmt: skip
    return upcast_int8(words, dtype, PACKED_PTX)


@triton.constexpr_function
def spread_bytes_ptx(half):
    """Write PTX that puts each of eight bytes in the low bits of a half of a register."""
    return " ".join(
        f"prmt.b32 ${out}, ${4 + 2 * half + out // 2}, 0, {(0x4140, 0x4342)[out % 2]:#x};"
        for out in range(4)
    )


@triton.jit
def int8_half(words, HALF: tl.constexpr, dtype: tl.constexpr):
    """Upcast INT8 codes as `fp8_half` does FP8 ones: a code's low seven bits, less its eighth."""
    spread = tl.inline_asm_elementwise(
        spread_bytes_ptx(HALF), "=&r,=&r,=&r,=&r,r,r,r,r", [words], tl.int16, True, 8
    )
    return biased_field(spread, 0, 0x7F, dtype) - biased_field(spread, 0, 0x80, dtype)


@triton.jit
def _hopper_upcast(words, zero, PLANE: tl.constexpr, dtype: tl.constexpr):
    return int8_half(words, PLANE, dtype)


class Int8(WeightFormat):
    bits = 8
    dequantise = staticmethod(_dequantise)
    scales_accumulator = True
    hopper_upcast = staticmethod(_hopper_upcast)
    samples: ClassVar = {"INT8 by channel": {}}

    def values(self, weight: QuantisedWeight) -> torch.Tensor:
        return widen(weight.codes.view(torch.int8)) * widen(weight.scales)

    def make_sample(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str, **options: Any
    ) -> tuple[QuantisedWeight, torch.Tensor]:
        codes = torch.randint(-128, 128, shape, dtype=torch.int8, device=device)
        scales = sample_scales(shape, 0, device) / 74
        return pack(codes, scales, int8_inputs=False), codes.double() * scales


FORMAT = Int8("int8")
