"""Tile choice: pure functions of a layer's shape and the device's limits.

Nothing here may depend on the batch, or a new batch would compile a new kernel.
"""

import functools
from dataclasses import dataclass, replace

from vllm_plugin.ops.limits import DeviceLimits
from vllm_plugin.ops.shapes import AttentionShape, next_power_of_2, padded_head_size

MAX_DECODE_ROWS = 64


@dataclass(frozen=True)
class RowTile:
    """For kernels that stream rows: norms, activations, rotary embedding, cache writes."""

    rows: int
    columns: int
    warps: int


@dataclass(frozen=True)
class AttentionTile:
    rows: int  # (query token, query head) pairs of one KV head
    keys: int  # keys in one turn of the loop
    warps: int
    stages: int
    programs: int  # split-KV aims at this many programs for each multiprocessor
    min_split: int  # no part of a split has fewer keys
    variant: int = 2
    maxnreg: int | None = None


# Keyed by the larger padded head size. 16-bit dtypes, tuned on an H100.
_DECODE = {
    64: AttentionTile(16, 128, warps=4, stages=5, programs=3, min_split=128, variant=1),
    128: AttentionTile(16, 64, warps=4, stages=5, programs=3, min_split=128, variant=1),
    256: AttentionTile(16, 32, warps=4, stages=5, programs=3, min_split=128, variant=1),
    512: AttentionTile(16, 32, warps=8, stages=3, programs=2, min_split=128, variant=1),
}
_HOPPER_PREFILL = {
    64: AttentionTile(128, 128, warps=4, stages=5, programs=2, min_split=512),
    128: AttentionTile(128, 128, warps=8, stages=5, programs=1, min_split=512),
    256: AttentionTile(128, 64, warps=8, stages=3, programs=1, min_split=512),
    512: AttentionTile(32, 32, warps=8, stages=3, programs=1, min_split=512),
}
# Sized to fit in registers on other chips; not timed on any.
_PORTABLE_PREFILL = {
    64: AttentionTile(128, 64, warps=4, stages=3, programs=2, min_split=512),
    128: AttentionTile(128, 64, warps=8, stages=3, programs=1, min_split=512),
    256: AttentionTile(64, 32, warps=8, stages=3, programs=1, min_split=512),
    512: AttentionTile(32, 32, warps=8, stages=3, programs=1, min_split=512),
}


class TilePolicy:
    """Tiles for a GPU. A target subclasses this to change them."""

    def rows(self, width: int, count: int, limits: DeviceLimits, *, whole: bool) -> RowTile:
        """A tile over `count` rows of `width`. `whole` keeps each row in one program.

        Only a target that compiles nothing may look at `count`.
        """
        return _row_tile(width, whole)

    def decode(self, shape: AttentionShape, query_len: int, limits: DeviceLimits) -> AttentionTile:
        """The tile for requests of up to `query_len` tokens, whose time goes to reading keys."""
        tile = _DECODE[_table_key(shape)]
        rows = min(max(tile.rows, next_power_of_2(shape.group * query_len)), MAX_DECODE_ROWS)
        return fit_attention_tile(replace(tile, rows=rows), shape, limits)

    def prefill(self, shape: AttentionShape, limits: DeviceLimits) -> AttentionTile:
        """The tile for all longer requests."""
        table = _HOPPER_PREFILL if limits.arch == "sm_90" else _PORTABLE_PREFILL
        return fit_attention_tile(table[_table_key(shape)], shape, limits)

    def merge(
        self, shape: AttentionShape, tile: AttentionTile, limits: DeviceLimits
    ) -> tuple[int, int]:
        """The rows and the parts that a program of the merge kernel holds at once."""
        vectors = 8192 // max(64, padded_head_size(shape.value_size))
        # Decode splits a few rows into many parts; prefill the other way round.
        rows = 1 if tile.rows <= 32 else min(tile.rows, vectors // 4)
        return rows, vectors // rows


class InterpreterTiles(TilePolicy):
    """The interpreter's time goes with the number of programs, so its tiles are few and large."""

    def rows(self, width: int, count: int, limits: DeviceLimits, *, whole: bool) -> RowTile:
        columns = next_power_of_2(width)
        return RowTile(min(next_power_of_2(count), max(1, (1 << 18) // columns)), columns, 1)

    def decode(self, shape: AttentionShape, query_len: int, limits: DeviceLimits) -> AttentionTile:
        rows = min(max(16, next_power_of_2(shape.group * query_len)), MAX_DECODE_ROWS)
        return AttentionTile(rows, 128, warps=1, stages=1, programs=1, min_split=1024)

    def prefill(self, shape: AttentionShape, limits: DeviceLimits) -> AttentionTile:
        return AttentionTile(256, 128, warps=1, stages=1, programs=1, min_split=1024)

    def merge(
        self, shape: AttentionShape, tile: AttentionTile, limits: DeviceLimits
    ) -> tuple[int, int]:
        return tile.rows, 4


@functools.cache
def _row_tile(width: int, whole: bool) -> RowTile:
    columns = next_power_of_2(width) if whole else min(next_power_of_2(width), 1024)
    rows = max(1, 1024 // columns)
    return RowTile(rows, columns, warps=min(16, max(4, rows * columns // 512)))


def _table_key(shape: AttentionShape) -> int:
    return max(64, padded_head_size(max(shape.head_size, shape.value_size)))


def attention_shared_memory(tile: AttentionTile, shape: AttentionShape) -> int:
    """An upper bound on a program's shared memory, which the compile checks hold to account."""
    key_width, value_width = padded_head_size(shape.head_size), padded_head_size(shape.value_size)
    # Loads of the block table take half of the pipeline's stages.
    buffers = (tile.stages + 1) // 2
    elements = tile.rows * key_width + buffers * tile.keys * (key_width + value_width)
    return elements * shape.dtype.itemsize + 3 * 1024


@functools.cache
def fit_attention_tile(
    tile: AttentionTile, shape: AttentionShape, limits: DeviceLimits
) -> AttentionTile:
    """Shrink `tile` until it fits the device's shared memory."""
    if shape.dtype.itemsize == 4:
        # Exact fp32 products run outside the matrix units, with their operands in registers.
        tile = replace(tile, rows=min(tile.rows, 32), keys=min(tile.keys, 32), stages=1)
    while attention_shared_memory(tile, shape) > limits.shared_memory:
        if tile.stages > 3:
            tile = replace(tile, stages=3)
        elif tile.rows > max(tile.keys, 16):
            tile = replace(tile, rows=tile.rows // 2)
        elif tile.keys > 16:
            tile = replace(tile, keys=tile.keys // 2)
        else:
            return replace(tile, stages=1)
    return tile
