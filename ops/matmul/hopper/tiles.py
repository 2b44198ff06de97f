"""Tiles for the Hopper kernels, tuned on an H200 with Qwen3-8B's layers."""

import functools
import math
from typing import NamedTuple

from vllm_plugin.ops.matmul.formats.base import CHUNK, WeightFormat
from vllm_plugin.ops.shapes import ceil_div

SMALL_M = 8
# The persistent kernel has a tile for each of these M, and the last serves all larger batches.
PERSISTENT_M_BUCKETS = (16, 32, 64, *range(128, 1025, 128), 2048)
MAX_M_BUCKET = PERSISTENT_M_BUCKETS[-1]
MAX_SPLIT_AREA = 8192  # A larger tile leaves no registers to reduce split-K.
MAX_STAGED_K = 16_384
_BYTES_A_MICROSECOND = 4e6
_QUANTISE_TIME = 3  # microseconds, at the least, for a kernel that only quantises


class SmallMTile(NamedTuple):
    """The tile of Hopper's small-M kernel."""

    block_n: int  # rows of the weight
    warps: int  # each takes one chunk of a K step
    registers: int
    staged: bool = False  # one row of x waits in shared memory, and may take its norm there
    stages: int = 0  # K steps of the weight in shared memory; 0 loads the next into registers
    prefetch: int = 0  # more bytes of each row, prefetched to L2 while the previous kernel runs


class PersistentTile(NamedTuple):
    """The tile of Hopper's persistent kernel.

    A program has a consumer warpgroup for each pair of its `m_tiles` and `n_tiles`. A `wide` tile's
    consumer takes both N tiles. That gives it a whole block of a gated result to quantise, and half
    as many rows' scales to hold.
    """

    block_m: int
    block_n: int  # rows of the weight
    m_tiles: int
    n_tiles: int
    stages: int  # K steps in shared memory
    registers: int  # a thread's, on average over the consumers and the producer
    resident: int  # programs that share a multiprocessor
    chunk_time: float  # microseconds of a busy multiprocessor
    block_k: int = CHUNK
    wide: bool = False

    def grid(self, m: int, n: int) -> tuple[int, int]:
        """Count the output tiles along M and along N."""
        n_programs = ceil_div(n, self.block_n * self.n_tiles)
        return ceil_div(m, self.block_m * self.m_tiles), n_programs


FP8_TO_64 = (
    PersistentTile(64, 32, 1, 1, 4, 80, 2, 0.15, block_k=256),
    PersistentTile(64, 64, 1, 1, 6, 80, 2, 0.2),
    PersistentTile(64, 64, 1, 3, 6, 128, 1, 0.5),
)
FP8_BEYOND = (
    PersistentTile(64, 32, 2, 1, 5, 168, 1, 0.19, block_k=256),
    PersistentTile(64, 64, 2, 1, 8, 168, 1, 0.26),
    PersistentTile(64, 128, 2, 1, 6, 168, 1, 0.43),
    PersistentTile(128, 64, 1, 3, 5, 128, 1, 0.62),
    PersistentTile(128, 128, 2, 1, 4, 168, 1, 0.79),
    PersistentTile(64, 64, 3, 1, 3, 128, 1, 0.35, block_k=256),
)
WIDE = (
    PersistentTile(64, 128, 1, 2, 4, 136, 1, 0.75, wide=True),
    PersistentTile(64, 128, 2, 2, 4, 168, 1, 0.86, wide=True),
)
BLOCKS_TO_64 = FP8_TO_64[0], FP8_TO_64[1]._replace(chunk_time=0.3), FP8_TO_64[2]
# The largest of FP8_BEYOND has no registers left for block scales. Its last is untimed with them.
BLOCKS_BEYOND = (*(t._replace(chunk_time=1.25 * t.chunk_time) for t in FP8_BEYOND[:-2]), WIDE[1])
INT4_BY_ROWS = {
    16: (
        PersistentTile(16, 64, 1, 1, 6, 64, 4, 0.29),
        PersistentTile(16, 64, 1, 3, 6, 64, 2, 0.75),
    ),
    32: (
        PersistentTile(32, 64, 1, 1, 4, 64, 4, 0.29),
        PersistentTile(32, 64, 1, 3, 8, 128, 1, 0.8),
    ),
    64: (PersistentTile(64, 64, 1, 1, 3, 80, 3, 0.29),),
}
INT4_BEYOND = (
    *INT4_BY_ROWS[64],
    PersistentTile(128, 64, 1, 2, 5, 168, 1, 0.84),
    PersistentTile(128, 64, 1, 3, 4, 128, 1, 1.15),
    PersistentTile(256, 64, 1, 2, 3, 168, 1, 1.5),
)
# For a plain weight, where `chunk_time` is not used. Above 128 rows the card is at its power limit,
# and in a long run a tile of 128 by 192 loses to cuBLAS.
PLAIN_TO_128 = PersistentTile(128, 64, 1, 3, 5, 128, 1, 0.0, block_k=64)
PLAIN_BEYOND = PersistentTile(128, 128, 2, 1, 4, 168, 1, 0.0, block_k=64)
_LEAST_BUSY = 0.95  # of the multiprocessors, over all waves. cuBLAS has more tiles to fit a shape.


@functools.cache
def small_m_tile(weight_format: WeightFormat, is_gemv: bool, n: int, k: int) -> SmallMTile:
    staged = is_gemv and k <= MAX_STAGED_K
    if weight_format.bits == 4:
        return SmallMTile(32 if n >= 4096 else 16, 8, 128, staged)
    if not staged:
        return SmallMTile(16, 8, 128, prefetch=1024)
    registers = 80 if weight_format.scales_accumulator else 128  # Scales of groups take more.
    if n >= 16_384:
        return SmallMTile(16, 4, registers, staged, stages=4)
    return SmallMTile(16, 8, registers, staged, stages=3, prefetch=1024)


def count_splits(tile: PersistentTile, tiles: int, k: int, multiprocessors: int) -> int:
    """Choose split-K: as many splits as run at once, each of at least eight chunks."""
    if tile.wide or tile.block_m * tile.block_n > MAX_SPLIT_AREA:
        return 1
    limit = min(k // (8 * CHUNK), 6)
    return max(1, min(multiprocessors * tile.resident // tiles, limit))


def _time(tile: PersistentTile, m: int, n: int, k: int, multiprocessors: int) -> float:
    """Estimate the matmul's time in microseconds."""
    m_programs, n_programs = tile.grid(m, n)
    splits = count_splits(tile, m_programs * n_programs, k, multiprocessors)
    waves = ceil_div(m_programs * n_programs * splits, multiprocessors)
    area = tile.block_m * tile.block_n * tile.m_tiles * tile.n_tiles
    reduction = 1 + area / 2700 if splits > 1 else 0
    return waves * k / CHUNK / splits * tile.chunk_time + reduction


@functools.cache
def _fastest(choices: tuple[PersistentTile, ...], *sizes: int) -> PersistentTile:
    return min(choices, key=lambda tile: _time(tile, *sizes))


def _m_bucket(m: int) -> int:
    return next((bucket for bucket in PERSISTENT_M_BUCKETS if bucket >= m), MAX_M_BUCKET)


def _block_scale_tiles(bucket: int) -> tuple[PersistentTile, ...]:
    return BLOCKS_TO_64 if bucket <= 64 else BLOCKS_BEYOND


def persistent_tile(
    weight_format: WeightFormat, in_blocks: bool, m: int, n: int, k: int, multiprocessors: int
) -> PersistentTile:
    """Choose the fastest tile. `in_blocks` is for an FP8 x with a scale for each chunk."""
    bucket = _m_bucket(m)
    choices: tuple[PersistentTile, ...] = FP8_TO_64 if bucket <= 64 else FP8_BEYOND
    if weight_format.bits == 4:
        choices = INT4_BY_ROWS.get(bucket, INT4_BEYOND)
    elif in_blocks:
        choices = _block_scale_tiles(bucket)
    return _fastest(choices, bucket, n, k, multiprocessors)


def fused_quant_tile(
    in_blocks: bool, m: int, n: int, k: int, multiprocessors: int
) -> PersistentTile | None:
    """Choose the tile of a gated FP8 matmul that quantises its output.

    None means that a narrower tile and a separate quantisation kernel are faster.
    """
    if not in_blocks:  # Slower at every size (benchmarks/rounding.py).
        return None
    sizes = _m_bucket(m), n, k, multiprocessors
    tile, plain = _fastest(WIDE, *sizes), _fastest(_block_scale_tiles(sizes[0]), *sizes)
    unfused = max(_time(plain, *sizes), n * k / _BYTES_A_MICROSECOND) + _QUANTISE_TIME
    return tile if _time(tile, *sizes) <= unfused else None


def _fills_the_chip(tile: PersistentTile, m: int, n: int, multiprocessors: int) -> bool:
    waves = ceil_div(math.prod(tile.grid(m, n)), multiprocessors)
    area = tile.block_m * tile.m_tiles * tile.block_n * tile.n_tiles
    return m * n >= _LEAST_BUSY * waves * multiprocessors * area


def plain_tile(m: int, n: int, multiprocessors: int) -> PersistentTile | None:
    """Choose the tile of a gated matmul on a plain weight, or None for cuBLAS.

    The kernel wins only by the launch and the traffic that its gate saves, so its tiles must be
    full, and fill the chip. Start-up compiles it only if one of the buckets takes it.
    """
    tile, bucket = PLAIN_TO_128 if m <= 128 else PLAIN_BEYOND, min(m, MAX_M_BUCKET)
    fills = all(_fills_the_chip(tile, rows, n, multiprocessors) for rows in (m, bucket))
    return tile if fills and bucket in PERSISTENT_M_BUCKETS else None
