"""Tiles for quantised products. They are sized to fit each chip, and have not been timed."""

import functools
from typing import NamedTuple

import torch

from vllm_plugin.ops.limits import DeviceLimits
from vllm_plugin.ops.quantised.weights import CHUNK
from vllm_plugin.ops.shapes import ceil_div

# A product has one kernel for all batches up to each of these many rows, and the last for more.
TILE_ROWS = (8, 16, 32, 64, 128)
LEAST_FP8_TILE = 64  # With fewer rows the time goes to reading weights, so x is not rounded.
# From here on, a linear layer without FP8 inputs decodes its weight once, not once a tile.
EXPAND_FROM = 1024


class QuantisedTile(NamedTuple):
    rows: int  # of x
    columns: int  # rows of the weight
    warps: int
    stages: int
    fp8_inputs: bool
    max_registers: int | None = None


def tile_rows(rows: float, dtype: torch.dtype, limits: DeviceLimits) -> int:
    """Exact fp32 products run outside the matrix units, with their operands in registers."""
    if dtype == torch.float32 and limits.arch != "interpreter":
        return TILE_ROWS[0]
    largest = TILE_ROWS[-1 if limits.arch in ("sm_90", "interpreter") else -2]  # or it spills
    return next((most for most in TILE_ROWS if rows <= most <= largest), largest)


@functools.cache
def choose_tile(
    kind: str, fp8_inputs: bool, rows: int, dtype: torch.dtype, limits: DeviceLimits, rounds: bool
) -> QuantisedTile:
    """A tile that `rounds` its result holds a block of gates and one of their partners."""
    fp8_inputs = fp8_inputs and limits.fp8 and rows >= LEAST_FP8_TILE
    if limits.arch == "interpreter":
        return QuantisedTile(rows, 1024, 1, 1, fp8_inputs)
    if dtype == torch.float32:
        return QuantisedTile(rows, 32, 8, 1, False)
    # Hopper's matrix unit takes 64 rows of the weight from each four warps.
    columns, warps = (64, 4) if rows < 64 else (2 * CHUNK if rounds else 128, 8)
    turn = columns * (CHUNK if kind == "fp8" else CHUNK // 2)
    turn += rows * CHUNK * (1 if fp8_inputs else 2)
    room = limits.shared_memory - 16 * 1024
    # Left to itself, ptxas holds these tiles to so few registers that they spill.
    registers = 128 if limits.arch == "sm_100" and rows == TILE_ROWS[0] else None
    if (limits.arch, kind, rows) == ("sm_80", "mxfp4", 64):
        registers = 168
    stages = max(1, min(4, room // turn))
    return QuantisedTile(rows, columns, warps, stages, fp8_inputs, registers)


def count_band(tiles: int) -> int:
    """Tiles of x that cross the weight together, so that both stay in L2."""
    return ceil_div(tiles, ceil_div(tiles, 8))


def count_splits(programs: int, depth: int, tile: QuantisedTile, limits: DeviceLimits) -> int:
    """As many parts of the depth as run at once, each of at least four turns."""
    resident = limits.multiprocessors * (4 if tile.rows < 64 else 1)
    return max(1, min(resident // programs, ceil_div(depth, CHUNK) // 4))


def expansion_rows(limits: DeviceLimits) -> int:
    """Rows of the weight in one program of the kernel that decodes it whole."""
    return 1024 if limits.arch == "interpreter" else 32
