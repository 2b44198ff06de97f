"""INT4 weights: codes from 0 to 15, with a scale and a zero point (or 8) for each group."""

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
from vllm_plugin.ops.matmul.formats.bits import (
    biased_field,
    counting_base,
    extract_field,
    join_planes,
    pack_planes,
    plane_group,
    unpack_planes,
)
from vllm_plugin.ops.precision import widen

INT4_GROUPS = (32, 64, 128)


def pack(
    codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, group: int
) -> QuantisedWeight:
    """Make the weight from one code in each byte, and contiguous scales and zero points."""
    stored = pack_planes(codes), scales, zeros, make_semaphores(codes)
    return QuantisedWeight(FORMAT, codes.shape[-1], group, *stored)


@triton.jit
def _dequantise(
    words, scales_ptr, zeros_ptr, scale_row, chunk, dtype: tl.constexpr,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, PACKED_PTX: tl.constexpr,
):  # fmt: skip
    NARROW: tl.constexpr = tl.float16 if dtype == tl.float16 else tl.bfloat16
    # The bits of 1024 or 128, whose mantissas count in ones.
    BASE: tl.constexpr = 0x6400 if dtype == tl.float16 else 0x4300
    planes = ()  # type: tuple
    for plane in tl.static_range(4):
        at = plane_group(scale_row, chunk, plane, GROUP, GROUPS)
        scale = tl.load(scales_ptr + at)  # [BLOCK_N, 1]
        zero = tl.full([1, 1], 8, tl.uint8) if zeros_ptr is None else tl.load(zeros_ptr + at)
        values = extract_field(words, -4 * plane, 0xF, BASE, PACKED_PTX).to(NARROW, bitcast=True)
        values -= (zero.to(tl.int16) | BASE).to(NARROW, bitcast=True)
        planes += (values.to(dtype) * scale.to(dtype),)
    return join_planes(planes)


@triton.jit
def _biased_zero(zero, dtype: tl.constexpr):
    """Upcast a zero point, or 8 for None, plus `counting_base`."""
    bits = tl.cast(8, tl.int16) if zero is None else zero.to(tl.int16)
    return (bits | counting_base(dtype)).to(dtype, bitcast=True)


@triton.jit
def _hopper_upcast(words, zero, PLANE: tl.constexpr, dtype: tl.constexpr):
    """Upcast 32 neighbouring codes less their zero point, exactly."""
    biased_zero = _biased_zero(zero, dtype)
    return biased_field(words, -4 * PLANE, 0xF, dtype) - biased_zero


@triton.jit
def _hopper_dequantise(words, column, groups, PLANE: tl.constexpr, dtype: tl.constexpr):
    group = groups[PLANE * len(groups) // 4]
    codes = biased_field(words, -4 * PLANE, 0xF, dtype)
    codes -= _biased_zero(group[1] if len(group) > 1 else None, dtype)
    return codes * group[0].to(dtype)


class Int4(WeightFormat):
    bits = 4
    dequantise = staticmethod(_dequantise)
    hopper_dequantise = staticmethod(_hopper_dequantise)
    hopper_upcast = staticmethod(_hopper_upcast)
    samples: ClassVar = {
        "INT4 in groups of 32 with zero points": {"group": 32, "zeros": True},
        "INT4 in groups of 64": {"group": 64, "zeros": False},
        "INT4 in groups of 128": {"group": 128, "zeros": False},
        "INT4 in groups of 128 with zero points": {"group": 128, "zeros": True},
        "INT4 by channel": {"group": 0, "zeros": False},
    }

    def values(self, weight: QuantisedWeight) -> torch.Tensor:
        k, group = weight.k, weight.group
        zeros = 8 if weight.zeros is None else per_element(weight.zeros, k, group)
        centred = widen(unpack_planes(weight.codes, k)) - zeros
        return centred * per_element(weight.scales, k, group)

    def make_sample(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str, **options: Any
    ) -> tuple[QuantisedWeight, torch.Tensor]:
        k, group = shape[-1], options["group"]
        scales = (sample_scales(shape, group, device) / 5).to(dtype)
        codes, zeros = torch.randint(16, shape, dtype=torch.uint8, device=device), None
        if options["zeros"]:
            zeros = torch.randint(16, scales.shape, dtype=torch.uint8, device=device)
        centred = codes.double() - (8 if zeros is None else per_element(zeros, k, group))
        return pack(codes, scales, zeros, group), centred * per_element(scales, k, group)


FORMAT = Int4("int4")
