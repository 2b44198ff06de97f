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
from vllm_plugin.ops.matmul.formats.bits import (
    e2m1_values,
    e8m0_scale,
    join_planes,
    pack_planes,
    plane_group,
    unpack_planes,
    upcast_e2m1,
    upcast_e8m0,
)
from vllm_plugin.ops.precision import widen

MXFP4_GROUP = 32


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
        values, scale = upcast_e2m1(words, plane, PACKED_PTX), upcast_e8m0(exponent)
        planes += (values.to(dtype) * scale.to(dtype),)
    return join_planes(planes)


@triton.constexpr_function
def e2m1_ptx(plane):
    """Write PTX in which a multiplication copies each code to bf16's sign and to bits 6 to 9."""
    low = 4 * (plane % 2)
    return (
        f"shr.b32 $0, $1, {8 * (plane // 2)}; and.b32 $0, $0, {0xF000F << low:#x}; "
        f"mul.lo.u32 $0, $0, {0x1040 >> low:#x}; and.b32 $0, $0, 0x81c081c0;"
    )


@triton.jit
def _hopper_upcast(words, zero, PLANE: tl.constexpr, dtype: tl.constexpr):
    """Upcast 32 neighbouring codes to bf16. Multiplying corrects the exponent's bias."""
    bits = tl.inline_asm_elementwise(e2m1_ptx(PLANE), "=r,r", [words], tl.int16, True, 2)
    return bits.to(tl.bfloat16, bitcast=True) * 2.0**126


@triton.jit
def _hopper_plane_scale(scales, PLANE: tl.constexpr):
    return e8m0_scale(scales, PLANE, tl.float32)


@triton.jit
def _hopper_dequantise(words, column, groups, PLANE: tl.constexpr, dtype: tl.constexpr):
    return _hopper_upcast(words, None, PLANE, dtype) * e8m0_scale(groups[0][0], PLANE, dtype)


class Mxfp4(WeightFormat):
    bits = 4
    dequantise = staticmethod(_dequantise)
    hopper_dequantise = staticmethod(_hopper_dequantise)
    hopper_upcast = staticmethod(_hopper_upcast)
    hopper_plane_scale = staticmethod(_hopper_plane_scale)
    chunk_scales = torch.int32
    dtypes = (torch.bfloat16, torch.float32)
    max_registers: ClassVar = {("sm_80", 64): 168}
    samples: ClassVar = {"MXFP4": {}}

    def values(self, weight: QuantisedWeight) -> torch.Tensor:
        scales = per_element(2 ** (widen(weight.scales) - 127), weight.k, MXFP4_GROUP)
        return e2m1_values(unpack_planes(weight.codes, weight.k)) * scales

    def make_sample(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str, **options: Any
    ) -> tuple[QuantisedWeight, torch.Tensor]:
        powers = (sample_scales(shape, MXFP4_GROUP, device) / 3).log2().round()
        codes = torch.randint(16, shape, dtype=torch.uint8, device=device)
        values = e2m1_values(codes) * per_element(2**powers, shape[-1], MXFP4_GROUP)
        return pack(codes, (powers + 127).to(torch.uint8)), values


FORMAT = Mxfp4("mxfp4")
