"""Tiles for the Hopper kernels, tuned on an H200 with Qwen3-8B's layers."""

import functools
from typing import NamedTuple

from vllm_plugin.ops.quantised.weights import CHUNK
from vllm_plugin.ops.shapes import ceil_div, next_power_of_2

FEW_ROWS = 8
# Each power of two up to this many rows has its tile, and the last serves all larger batches.
MOST_ROWS = 2048
SPLIT_AREA = 8192  # A group with a larger tile has no registers left to join parts.
_WIDEST_STAGED = 16_384
_BYTES_A_MICROSECOND = 4e6
_ROUNDING_TIME = 3  # microseconds, at the least, for a kernel that only rounds


class FewRowsTile(NamedTuple):
    columns: int  # rows of the weight
    warps: int  # each takes one chunk in a turn
    registers: int
    staged: bool = False  # one row of x waits in shared memory, and may take its norm there
    slots: int = 0  # turns of the weight in shared memory; 0 loads the next turn into registers
    prefetch: int = 0  # more bytes of each row, asked into L2 while the previous kernel runs


class ManyRowsTile(NamedTuple):
    """A program has a group of four warps for each pair of a tile of x and one of the weight.

    A `wide` tile's group takes both tiles of the weight. That gives it a whole block of a gated
    result to round, and half as many rows' scales to hold.
    """

    rows: int  # in a tile of x
    columns: int  # in a tile of the weight
    x_tiles: int
    weight_tiles: int
    slots: int  # turns in shared memory
    registers: int  # a thread's, on average over those groups and the loader's
    resident: int  # programs that share a multiprocessor
    chunk_time: float  # microseconds of a busy multiprocessor
    depth: int = CHUNK  # of a turn
    wide: bool = False

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """The programs' tiles along x and along the weight."""
        across = ceil_div(columns, self.columns * self.weight_tiles)
        return ceil_div(rows, self.rows * self.x_tiles), across


FP8_TO_64 = (
    ManyRowsTile(64, 32, 1, 1, 4, 80, 2, 0.15, depth=256),
    ManyRowsTile(64, 64, 1, 1, 6, 80, 2, 0.2),
    ManyRowsTile(64, 64, 1, 3, 6, 128, 1, 0.5),
)
FP8_BEYOND = (
    ManyRowsTile(64, 32, 2, 1, 5, 168, 1, 0.19, depth=256),
    ManyRowsTile(64, 64, 2, 1, 8, 168, 1, 0.26),
    ManyRowsTile(64, 128, 2, 1, 6, 168, 1, 0.43),
    ManyRowsTile(128, 64, 1, 3, 5, 128, 1, 0.62),
    ManyRowsTile(128, 128, 2, 1, 4, 168, 1, 0.79),
)
WIDE = (
    ManyRowsTile(64, 128, 1, 2, 4, 136, 1, 0.75, wide=True),
    ManyRowsTile(64, 128, 2, 2, 4, 168, 1, 0.86, wide=True),
)
BLOCKS_TO_64 = FP8_TO_64[0], FP8_TO_64[1]._replace(chunk_time=0.3), FP8_TO_64[2]
# The largest of FP8_BEYOND has no registers left for the scales of blocks.
BLOCKS_BEYOND = (*(t._replace(chunk_time=1.25 * t.chunk_time) for t in FP8_BEYOND[:-1]), WIDE[1])
INT4_BY_ROWS = {
    16: (ManyRowsTile(16, 64, 1, 1, 6, 64, 4, 0.29), ManyRowsTile(16, 64, 1, 3, 6, 64, 2, 0.75)),
    32: (ManyRowsTile(32, 64, 1, 1, 4, 64, 4, 0.29), ManyRowsTile(32, 64, 1, 3, 8, 128, 1, 0.8)),
    64: (ManyRowsTile(64, 64, 1, 1, 3, 80, 3, 0.29),),
}
INT4_BEYOND = (
    *INT4_BY_ROWS[64],
    ManyRowsTile(128, 64, 1, 2, 5, 168, 1, 0.84),
    ManyRowsTile(128, 64, 1, 3, 4, 128, 1, 1.15),
    ManyRowsTile(256, 64, 1, 2, 3, 168, 1, 1.5),
)


@functools.cache
def few_rows_tile(kind: str, one_row: bool, columns: int, depth: int) -> FewRowsTile:
    staged = one_row and depth <= _WIDEST_STAGED
    if kind == "int4":
        return FewRowsTile(32 if columns >= 4096 else 16, 8, 128, staged)
    if not staged:
        return FewRowsTile(16, 8, 128, prefetch=1024)
    if columns >= 16_384:
        return FewRowsTile(16, 4, 80, staged, slots=4)
    return FewRowsTile(16, 8, 80, staged, slots=3, prefetch=1024)


def count_splits(tile: ManyRowsTile, tiles: int, depth: int, multiprocessors: int) -> int:
    """As many parts of the depth as run at once, each of at least eight chunks."""
    if tile.wide or tile.rows * tile.columns > SPLIT_AREA:
        return 1
    most = min(depth // (8 * CHUNK), 6)
    return max(1, min(multiprocessors * tile.resident // tiles, most))


def _time(tile: ManyRowsTile, rows: int, columns: int, depth: int, multiprocessors: int) -> float:
    down, across = tile.grid(rows, columns)
    splits = count_splits(tile, down * across, depth, multiprocessors)
    waves = ceil_div(down * across * splits, multiprocessors)
    area = tile.rows * tile.columns * tile.x_tiles * tile.weight_tiles
    joining = 1 + area / 2700 if splits > 1 else 0
    return waves * depth / CHUNK / splits * tile.chunk_time + joining


@functools.cache
def _fastest(choices: tuple[ManyRowsTile, ...], *sizes: int) -> ManyRowsTile:
    return min(choices, key=lambda tile: _time(tile, *sizes))


def _row_class(rows: int) -> int:
    return min(max(next_power_of_2(rows), 2 * FEW_ROWS), MOST_ROWS)


def many_rows_tile(
    kind: str, in_blocks: bool, rows: int, columns: int, depth: int, multiprocessors: int
) -> ManyRowsTile:
    """`in_blocks` is for an FP8 x with a scale for each chunk."""
    most = _row_class(rows)
    choices: tuple[ManyRowsTile, ...] = FP8_TO_64 if most <= 64 else FP8_BEYOND
    if kind == "int4":
        choices = INT4_BY_ROWS.get(most, INT4_BEYOND)
    elif in_blocks:
        choices = BLOCKS_TO_64 if most <= 64 else BLOCKS_BEYOND
    return _fastest(choices, most, columns, depth, multiprocessors)


def rounding_tile(
    in_blocks: bool, rows: int, columns: int, depth: int, multiprocessors: int
) -> ManyRowsTile | None:
    """For a gated FP8 product. None where a narrower tile and a kernel that rounds are sooner."""
    if not in_blocks:  # Slower at every size (benchmarks/rounding.py).
        return None
    sizes = _row_class(rows), columns, depth, multiprocessors
    tile, plain = _fastest(WIDE, *sizes), many_rows_tile("fp8", in_blocks, *sizes)
    apart = max(_time(plain, *sizes), columns * depth / _BYTES_A_MICROSECOND) + _ROUNDING_TIME
    return tile if _time(tile, *sizes) <= apart else None
