"""MXFP4 weights: E2M1 codes, each 32 of which are scaled by 2 ** (exponent - 127)."""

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
from vllm_plugin.ops.matmul.formats.bits import extract_field, join_planes, pack_planes, plane_group

MXFP4_GROUP = 32
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def pack(codes: torch.Tensor, exponents: torch.Tensor) -> QuantisedWeight:
    """Make the weight from one code in each byte. Exponents are padded to whole chunks too."""
    exponents = F.pad(exponents, (0, -exponents.shape[-1] % (CHUNK // MXFP4_GROUP)))
    stored = pack_planes(codes), exponents.contiguous(), None, make_semaphores(codes)
    return QuantisedWeight(FORMAT, codes.shape[-1], MXFP4_GROUP, *stored)


@triton.jit
def _dequantise(
    words, scales_ptr, zeros_ptr, scale_row, chunk, dtype: tl.constexpr,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, PACKED_PTX: tl.constexpr,
):  # fmt: skip
    planes = ()  # type: tuple
    for plane in tl.static_range(4):
        exponent = tl.load(scales_ptr + plane_group(scale_row, chunk, plane, GROUP, GROUPS))
        bits = extract_field(words, 6 - 4 * plane, 0x01C0, 0, PACKED_PTX)
        bits |= extract_field(words, 12 - 4 * plane, 0x8000, 0, PACKED_PTX)
        values = bits.to(tl.bfloat16, bitcast=True) * tl.full([1, 1], 2.0**126, tl.bfloat16)
        scale = (exponent.to(tl.int16) << 7).to(tl.bfloat16, bitcast=True)
        planes += (values.to(dtype) * scale.to(dtype),)
    return join_planes(planes)


class Mxfp4(WeightFormat):
    bits = 4
    dequantise = staticmethod(_dequantise)
    e2m1 = True
    on_hopper = True
    dtypes = (torch.bfloat16, torch.float32)
    max_registers: ClassVar = {("sm_80", 64): 168}
    samples: ClassVar = {"MXFP4": {}}

    def make_sample(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str, **options: Any
    ) -> tuple[QuantisedWeight, torch.Tensor]:
        powers = (sample_scales(shape, MXFP4_GROUP, device) / 3).log2().round()
        codes = torch.randint(16, shape, dtype=torch.uint8, device=device)
        numbers = torch.tensor([*_E2M1, *(-number for number in _E2M1)], device=device)
        values = numbers[codes.long()] * per_element(2**powers, shape[-1], MXFP4_GROUP)
        return pack(codes, (powers + 127).to(torch.uint8)), values


FORMAT = Mxfp4("mxfp4")
