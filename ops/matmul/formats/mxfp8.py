"""MXFP8 weights: E4M3 codes, each 32 of which are scaled by 2 ** (exponent - 127)."""

from typing import Any, ClassVar

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.matmul.formats.base import (
    QuantisedWeight,
    WeightFormat,
    make_semaphores,
    per_element,
    sample_scales,
)
from vllm_plugin.ops.matmul.formats.bits import e8m0_scale, plane_group, spread_groups, upcast_e8m0
from vllm_plugin.ops.matmul.formats.fp8 import fp8_half, upcast_e4m3
from vllm_plugin.ops.precision import widen
from vllm_plugin.ops.shapes import FP8

MXFP8_GROUP = 32


def pack(codes: torch.Tensor, exponents: torch.Tensor) -> QuantisedWeight:
    """Make the weight. The codes stay in their order."""
    stored = codes.contiguous().view(torch.int16), exponents.contiguous(), None
    return QuantisedWeight(FORMAT, codes.shape[-1], MXFP8_GROUP, *stored, make_semaphores(codes))


@triton.jit
def _dequantise(
    words, scales_ptr, zeros_ptr, scale_row, chunk, dtype: tl.constexpr,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, PACKED_PTX: tl.constexpr,
):  # fmt: skip
    scales = ()  # type: tuple
    for plane in tl.static_range(4):
        exponent = tl.load(scales_ptr + plane_group(scale_row, chunk, plane, GROUP, GROUPS))
        scales += (upcast_e8m0(exponent).to(dtype),)
    return upcast_e4m3(words, dtype, PACKED_PTX) * spread_groups(scales, 128)


@triton.jit
def _hopper_dequantise(words, column, groups, PLANE: tl.constexpr, dtype: tl.constexpr):
    return fp8_half(words, PLANE, dtype) * e8m0_scale(groups[0][0], column >> 4, dtype)


class Mxfp8(WeightFormat):
    bits = 8
    dequantise = staticmethod(_dequantise)
    hopper_dequantise = staticmethod(_hopper_dequantise)
    chunk_scales = torch.int32
    dtypes = (torch.bfloat16, torch.float32)
    samples: ClassVar = {"MXFP8": {}}

    def values(self, weight: QuantisedWeight) -> torch.Tensor:
        scales = per_element(2 ** (widen(weight.scales) - 127), weight.k, MXFP8_GROUP)
        return widen(weight.codes.view(FP8)) * scales

    def make_sample(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str, **options: Any
    ) -> tuple[QuantisedWeight, torch.Tensor]:
        powers = (sample_scales(shape, MXFP8_GROUP, device) / 64).log2().round()
        codes = (torch.randn(shape, device=device) * 64).to(FP8)
        values = codes.double() * per_element(2**powers, shape[-1], MXFP8_GROUP)
        return pack(codes, (powers + 127).to(torch.uint8)), values


FORMAT = Mxfp8("mxfp8")
