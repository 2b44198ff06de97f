"""INT8 weights with a scale, and perhaps a zero point, for each group."""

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
from vllm_plugin.ops.matmul.formats.bits import plane_group, spread_groups
from vllm_plugin.ops.matmul.formats.int8 import int8_half, upcast_int8
from vllm_plugin.ops.precision import widen


def pack(
    codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, group: int
) -> QuantisedWeight:
    """Make the weight from signed codes, and contiguous scales and zero points."""
    stored = codes.contiguous().view(torch.int16), scales, zeros, make_semaphores(codes)
    return QuantisedWeight(FORMAT, codes.shape[-1], group, *stored)


@triton.jit
def _dequantise(
    words, scales_ptr, zeros_ptr, scale_row, chunk, dtype: tl.constexpr,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, PACKED_PTX: tl.constexpr,
):  # fmt: skip
    PLANES: tl.constexpr = GROUP // 32 if GROUP > 0 else 4  # of a group
    scales = ()  # type: tuple
    zeros = ()  # type: tuple
    for plane in tl.static_range(0, 4, PLANES):
        at = plane_group(scale_row, chunk, plane, GROUP, GROUPS)
        scales += (tl.load(scales_ptr + at).to(dtype),)
        if zeros_ptr is not None:
            zeros += (tl.load(zeros_ptr + at).to(tl.float32).to(dtype),)
    values = upcast_int8(words, dtype, PACKED_PTX)
    if zeros_ptr is not None:
        values -= spread_groups(zeros, 128)
    return values * spread_groups(scales, 128)


@triton.jit
def _hopper_dequantise(words, column, groups, PLANE: tl.constexpr, dtype: tl.constexpr):
    """Dequantise half of a chunk. Each group has an equal run of its 64 columns."""
    codes = int8_half(words, PLANE, dtype)
    fields = ()  # type: tuple
    for field in tl.static_range(len(groups[0])):
        number = groups[0][field].to(tl.float32).to(dtype)
        for index in tl.static_range(1, len(groups)):
            other = groups[index][field].to(tl.float32).to(dtype)
            number = tl.where(column // (64 // len(groups)) == index, other, number)
        fields += (number,)
    return (codes - fields[1] if len(fields) > 1 else codes) * fields[0]


class GroupedInt8(WeightFormat):
    bits = 8
    dequantise = staticmethod(_dequantise)
    hopper_dequantise = staticmethod(_hopper_dequantise)
    samples: ClassVar = {
        "INT8 in groups of 32 with zero points": {"group": 32, "zeros": True},
        "INT8 in groups of 64": {"group": 64, "zeros": False},
        "INT8 in groups of 128": {"group": 128, "zeros": False},
        "INT8 by channel with zero points": {"group": 0, "zeros": True},
    }

    def values(self, weight: QuantisedWeight) -> torch.Tensor:
        k, group = weight.k, weight.group
        zeros = 0 if weight.zeros is None else per_element(weight.zeros, k, group)
        return (widen(weight.codes.view(torch.int8)) - zeros) * per_element(weight.scales, k, group)

    def make_sample(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str, **options: Any
    ) -> tuple[QuantisedWeight, torch.Tensor]:
        k, group = shape[-1], options["group"]
        scales = (sample_scales(shape, group, device) / 90).to(dtype)
        codes, zeros = torch.randint(-128, 128, shape, dtype=torch.int8, device=device), None
        if options["zeros"]:
            zeros = torch.randint(-128, 128, scales.shape, dtype=torch.int8, device=device)
        centred = codes.double() - (0 if zeros is None else per_element(zeros, k, group))
        return pack(codes, scales, zeros, group), centred * per_element(scales, k, group)


FORMAT = GroupedInt8("grouped_int8")
