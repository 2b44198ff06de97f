"""Tiles of the portable quantised matmul. They are sized to fit each chip, and are untimed."""

import functools
from typing import NamedTuple

import torch

from vllm_plugin.ops.limits import DeviceLimits
from vllm_plugin.ops.matmul.formats.base import CHUNK, QuantisedWeight, WeightFormat
from vllm_plugin.ops.shapes import ceil_div

# One kernel serves every M up to each of these, and the last serves all larger ones.
BLOCK_MS = (8, 16, 32, 64, 128)
MIN_FP8_BLOCK_M = 64  # A smaller M is bound by reading weights, so x is not quantised.
# From here on, a linear layer without FP8 inputs dequantises its weight once, not once a tile.
DEQUANTISE_FROM_M = 1024


class QuantisedShape(NamedTuple):
    """A matmul on a quantised weight of [n, k]."""

    format: WeightFormat
    n: int
    k: int
    dtype: torch.dtype  # the model's
    fp8_inputs: bool  # x may be quantised
    block_scales: bool  # the scales change along K


def shape_of(weight: QuantisedWeight, dtype: torch.dtype, block_scales: bool) -> QuantisedShape:
    return QuantisedShape(weight.format, weight.n, weight.k, dtype, weight.fp8_inputs, block_scales)


class QuantisedMatmulShape(NamedTuple):
    """A dense matmul on a quantised weight of [n, k], in the detail that a tile is tuned for."""

    format: WeightFormat
    n: int  # gate and up together if `gated`
    k: int
    dtype: torch.dtype  # the model's
    group: int  # elements along K that share a scale; 0 for all
    scale_rows: int = 1  # rows of the weight that share their scales
    zeros: bool = False  # The weight has zero points.
    x_group: int | None = None  # `group` of an x that is quantised to FP8
    norm: bool = False  # The kernel may fuse an RMS norm of x.
    gated: bool = False
    hopper: bool = False  # A Gluon kernel runs it, not the portable one.

    @property
    def fp8_inputs(self) -> bool:
        return self.x_group is not None


class QuantisedTile(NamedTuple):
    """The tile and launch options of the portable quantised matmul."""

    block_m: int
    block_n: int  # rows of the weight
    warps: int
    stages: int
    fp8_inputs: bool  # x is quantised first
    max_registers: int | None = None

    def stage_bytes(self, weight_format: WeightFormat) -> int:
        """Count the shared memory that one K step takes, for a 16-bit model."""
        x_bytes = self.block_m * CHUNK * (1 if self.fp8_inputs else 2)
        return x_bytes + self.block_n * CHUNK * weight_format.bits // 8


def choose_block_m(m: float, dtype: torch.dtype, limits: DeviceLimits) -> int:
    """Choose BLOCK_M. Exact fp32 runs without tensor cores, with its operands in registers."""
    if dtype == torch.float32 and limits.arch != "interpreter":
        return BLOCK_MS[0]
    largest = BLOCK_MS[-1 if limits.arch in ("sm_90", "interpreter") else -2]  # or it spills
    return next((most for most in BLOCK_MS if m <= most <= largest), largest)


@functools.cache
def choose_tile(
    shape: QuantisedShape, block_m: int, limits: DeviceLimits, quantise_output: bool
) -> QuantisedTile:
    """Choose the tile. One that quantises its output holds a block of gate rows and one of up."""
    fp8_inputs = shape.fp8_inputs and limits.fp8 and block_m >= MIN_FP8_BLOCK_M
    if limits.arch == "interpreter":
        return QuantisedTile(block_m, 1024, 1, 1, fp8_inputs)
    if shape.dtype == torch.float32:
        return QuantisedTile(block_m, 32, 8, 1, False)
    # Hopper's tensor cores take 64 rows of the weight from each four warps.
    block_n, warps = (64, 4) if block_m < 64 else (2 * CHUNK if quantise_output else 128, 8)
    # Left to itself, ptxas holds these tiles to so few registers that they spill.
    registers = 128 if limits.arch == "sm_100" and block_m == BLOCK_MS[0] else None
    registers = shape.format.max_registers.get((limits.arch, block_m), registers)
    tile = QuantisedTile(block_m, block_n, warps, 1, fp8_inputs, registers)
    stages = (limits.shared_memory - 16 * 1024) // tile.stage_bytes(shape.format)
    return tile._replace(stages=max(1, min(4, stages)))


def choose_group_m(m_tiles: int) -> int:
    """Choose how many tiles of x cross the weight together, so that both stay in L2."""
    return ceil_div(m_tiles, ceil_div(m_tiles, 8))


def count_splits(programs: int, k: int, tile: QuantisedTile, limits: DeviceLimits) -> int:
    """Choose split-K: as many splits as run at once, each of at least four K steps."""
    resident = limits.multiprocessors * (4 if tile.block_m < 64 else 1)
    return max(1, min(resident // programs, ceil_div(k, CHUNK) // 4))


def dequantise_block_n(limits: DeviceLimits) -> int:
    """Choose BLOCK_N for the kernel that dequantises a whole weight."""
    return 1024 if limits.arch == "interpreter" else 32
