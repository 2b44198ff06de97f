"""NVFP4 weights: E2M1 codes, with an E4M3 scale for each 16 and an fp32 scale for each row."""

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
from vllm_plugin.ops.matmul.formats.bits import (
    e2m1_values,
    join_planes,
    pack_planes,
    spread_groups,
    unpack_planes,
    upcast_e2m1,
)
from vllm_plugin.ops.shapes import FP8

NVFP4_GROUP = 16


def pack(codes: torch.Tensor, scales: torch.Tensor, row_scales: torch.Tensor) -> QuantisedWeight:
    """Make the weight from one code in each byte. Scales are padded to whole chunks too."""
    scales = F.pad(scales.view(torch.uint8), (0, -scales.shape[-1] % (CHUNK // NVFP4_GROUP)))
    stored = pack_planes(codes), scales.contiguous(), None, make_semaphores(codes)
    k = codes.shape[-1]
    return QuantisedWeight(FORMAT, k, NVFP4_GROUP, *stored, row_scales=row_scales.contiguous())


@triton.jit
def _upcast_scale(four_scales, BYTE: tl.constexpr, dtype: tl.constexpr):
    """Upcast one of an int32's E4M3 numbers. Multiplying corrects the exponent's bias."""
    NARROW: tl.constexpr = tl.float16 if dtype == tl.float16 else tl.bfloat16
    SHIFT: tl.constexpr = 7 if dtype == tl.float16 else 4
    bits = (four_scales << 24 - 8 * BYTE >> 24 << SHIFT & (0x8000 | 0x7F << SHIFT)).to(tl.int16)
    rebias = tl.full([1, 1], 2.0**8 if dtype == tl.float16 else 2.0**120, NARROW)
    return (bits.to(NARROW, bitcast=True) * rebias).to(dtype)


@triton.jit
def _dequantise(
    words, scales_ptr, zeros_ptr, scale_row, chunk, dtype: tl.constexpr,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, PACKED_PTX: tl.constexpr,
):  # fmt: skip
    """A code times its scale is exact in fp16 and bf16. The kernel applies the row's scale."""
    four_ptrs = (scales_ptr + scale_row + chunk * 8).to(tl.pointer_type(tl.int32))
    planes = ()  # type: tuple
    for half in tl.static_range(2):
        four = tl.load(four_ptrs + half)  # [BLOCK_N, 1]
        for plane in tl.static_range(2):
            pair = _upcast_scale(four, 2 * plane, dtype), _upcast_scale(four, 2 * plane + 1, dtype)
            values = upcast_e2m1(words, 2 * half + plane, dtype, PACKED_PTX)
            planes += (values.to(dtype) * spread_groups(pair, 32),)
    return join_planes(planes)


class Nvfp4(WeightFormat):
    bits = 4
    dequantise = staticmethod(_dequantise)
    samples: ClassVar = {"NVFP4": {}}

    def values(self, weight: QuantisedWeight) -> torch.Tensor:
        assert weight.row_scales is not None
        scales = per_element(weight.scales.view(FP8), weight.k, NVFP4_GROUP)
        return e2m1_values(unpack_planes(weight.codes, weight.k)) * scales * weight.row_scales

    def make_sample(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str, **options: Any
    ) -> tuple[QuantisedWeight, torch.Tensor]:
        codes = torch.randint(16, shape, dtype=torch.uint8, device=device)
        scales = (sample_scales(shape, NVFP4_GROUP, device) * shape[-1] ** 0.5 * 256).to(FP8)
        row_scales = sample_scales(shape, 0, device) / (3 * 256)
        values = e2m1_values(codes) * per_element(scales, shape[-1], NVFP4_GROUP) * row_scales
        return pack(codes, scales, row_scales), values


FORMAT = Nvfp4("nvfp4")
