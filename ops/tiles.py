"""Tile choice: pure functions of a layer's shape and the device's limits.

A batch may only pick among a few tiles that start-up compiles, or it would compile a new kernel.
"""

import functools
from dataclasses import dataclass, replace

from vllm_plugin.ops.limits import DeviceLimits
from vllm_plugin.ops.shapes import (
    MAX_HEAD_SIZE,
    AttentionShape,
    ExpertsShape,
    ProductShape,
    ceil_div,
    next_power_of_2,
    padded_head_size,
)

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
    # Look blocks up a turn ahead, in registers. Otherwise that takes half of the pipeline's stages.
    lookahead: bool = True
    # Give the turns that need no mask a loop of their own. It pays where arithmetic is the limit.
    unmasked_loop: bool = False
    max_registers: int | None = None  # NVIDIA only; 128 lets two programs of 8 warps share an SM
    # Above 0, the Gluon kernel runs wherever it can, with this many keys in a turn.
    hopper_keys: int = 0

    @functools.cached_property
    def options(self) -> dict[str, int]:
        limit = {} if self.max_registers is None else {"maxnreg": self.max_registers}
        return {"num_warps": self.warps, "num_stages": self.stages, **limit}


@dataclass(frozen=True)
class MergeTile:
    """The rows, the parts of each, and the channels that a program of the merge kernel holds."""

    rows: int
    parts: int
    warps: int
    columns: int = MAX_HEAD_SIZE


@dataclass(frozen=True)
class ExpertTile:
    rows: int  # tokens of one expert; 1 picks the kernels that group nothing
    columns: int  # outputs in one program
    depth: int  # in one turn of the loop
    warps: int
    stages: int = 1


@dataclass(frozen=True)
class ProductTile:
    rows: int  # of x: 1 picks the kernel without the matrix unit
    columns: int  # rows of the weight in one program
    depth: int  # in one turn of the loop
    warps: int
    stages: int = 1
    lanes: int = 1  # parts of a turn's depth, which warps take side by side
    prefetch: int = 0  # depth that is asked into L2 while the previous kernel still runs
    fused_norm: bool = True  # otherwise the norm is a kernel of its own
    descriptors: bool = False  # On Hopper, the invariant product loads by the tensor copy engine.


# The tables are keyed by the larger padded head size. Up to 256, those for decode and for Hopper
# were tuned on an H200 in bf16. The others are sized to fit, and have not been timed.
_decode = functools.partial(AttentionTile, rows=16, stages=3, min_split=64)
_DECODE = {
    64: _decode(keys=64, warps=2, programs=4),
    128: _decode(keys=32, warps=2, programs=4),
    256: _decode(keys=16, warps=2, programs=4, min_split=32),
    512: _decode(keys=16, warps=4, programs=2),
}
_prefill = functools.partial(AttentionTile, warps=8, min_split=512, unmasked_loop=True)
_PREFILL = {
    64: _prefill(128, 64, stages=3, programs=2),
    128: _prefill(128, 64, stages=2, programs=1),
    256: _prefill(64, 32, stages=2, programs=1),
    512: _prefill(32, 32, stages=2, programs=1),
}
_hopper = functools.partial(_prefill, 128, programs=1, stages=3, lookahead=False, hopper_keys=128)
_HOPPER_PREFILL = _PREFILL | {
    64: _hopper(128, stages=2, lookahead=True, max_registers=128),
    128: _hopper(64, max_registers=128),
    256: _hopper(64, hopper_keys=64),
}
_shared = functools.partial(AttentionTile, stages=3, programs=2, min_split=256)
_SHARED = {
    64: _shared(64, 64, 4, lookahead=False),
    128: _shared(64, 64, 4),  # tuned on an H200
    256: _shared(64, 32, 8, lookahead=False),
}
_HOPPER_TWO_PARTS = _hopper(64)
# For heads of 128 in an FP8 cache.
_HOPPER_FP8_DECODE, _HOPPER_FP8_PREFILL = _decode(keys=64, warps=2, programs=4), _hopper(128)
_HOPPER_LATENT = _decode(keys=64, warps=8, stages=2, programs=1, min_split=128, hopper_keys=64)
# By an expert's most tokens on average: the gated product's tile, then the other's. Tuned on an
# H200 with the experts of DeepSeek-V2-Lite and Qwen3-30B-A3B.
_UNGROUPED = ExpertTile(1, 1, 1024, warps=2), ExpertTile(1, 2, 128, warps=2)
_EXPERTS = {
    8: (ExpertTile(16, 64, 128, 4, 3), ExpertTile(16, 64, 128, 4, 3)),
    16: (ExpertTile(32, 64, 64, 4, 4), ExpertTile(32, 64, 128, 4, 3)),
    64: (ExpertTile(64, 64, 64, 4, 3), ExpertTile(64, 128, 64, 8, 4)),
    None: (ExpertTile(128, 128, 64, 8, 4), ExpertTile(128, 128, 64, 4, 3)),
}
# For batch invariance, smallest first: plain products, then gated ones. Tuned on an H200 with the
# weights of Qwen3-8B.
_INVARIANT = (
    ProductTile(16, 32, 256, warps=2, stages=4),
    ProductTile(64, 64, 128, warps=4, stages=6),
    ProductTile(128, 64, 128, warps=4, stages=4, descriptors=True),
    ProductTile(128, 128, 64, warps=8, stages=4),
    ProductTile(256, 128, 64, warps=8, stages=4, descriptors=True),
)
_INVARIANT_GATED = (
    ProductTile(16, 32, 128, warps=2, stages=4),
    ProductTile(64, 64, 64, warps=4, stages=3),
    ProductTile(128, 128, 64, warps=8, stages=4, descriptors=True),
)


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
        if shape.latent:
            return _latent_tile(shape, rows, limits)
        on_hopper = limits.arch == "sm_90"
        if on_hopper and shape.fp8_cache and _table_key(shape) == 128 and rows == tile.rows:
            tile = _HOPPER_FP8_DECODE
        warps = tile.warps if rows == tile.rows else max(tile.warps, 4)
        return fit_attention_tile(replace(tile, rows=rows, warps=warps), shape, limits)

    def prefill(self, shape: AttentionShape, limits: DeviceLimits) -> AttentionTile:
        """The tile for all longer requests."""
        if shape.latent:
            return _latent_tile(shape, MAX_DECODE_ROWS, limits)
        on_hopper, key = limits.arch == "sm_90", _table_key(shape)
        tile = (_HOPPER_PREFILL if on_hopper else _PREFILL)[key]
        if on_hopper and key == 128 and shape.key_parts[1]:
            tile = _HOPPER_TWO_PARTS
        elif on_hopper and key == 128 and shape.fp8_cache:
            tile = _HOPPER_FP8_PREFILL
        return fit_attention_tile(tile, shape, limits)

    def shared(self, shape: AttentionShape, limits: DeviceLimits) -> AttentionTile | None:
        """The tile whose rows are the requests of one prefix. With None, each reads its own."""
        tile = _SHARED.get(_table_key(shape))
        return tile and fit_attention_tile(tile, shape, limits)

    def merge(self, shape: AttentionShape, tile: AttentionTile, limits: DeviceLimits) -> MergeTile:
        """Decode splits a few rows into many parts, and prefill the other way round.

        Starting warps is most of a decode merge's time, so it has as few as will do.
        """
        if tile.rows <= 32 or shape.latent:
            return MergeTile(rows=1, parts=32, warps=1, columns=128)
        width = max(128, padded_head_size(shape.value_size))
        return MergeTile(rows=2048 // width, parts=4, warps=4)

    def product(self, shape: ProductShape, rows: int, limits: DeviceLimits) -> ProductTile | None:
        """The tile for up to `rows` rows, or None for torch's product.

        Which is faster has to be measured, so tiles come from `vllm-plugin tune` alone.
        """
        return None

    def invariant_product(
        self, shape: ProductShape, rows: int, limits: DeviceLimits
    ) -> ProductTile:
        """The tile under batch invariance. Any `rows` takes that of the next power of two.

        It is the smallest whose programs all run at once, or else the largest that the rows fill.
        """
        if shape.dtype.itemsize == 4:
            return ProductTile(32, 32, 32, warps=4)
        rows = 16 if rows <= 16 else max(64, next_power_of_2(rows))
        tiles = _INVARIANT_GATED if shape.gated else _INVARIANT
        for tile in (each for each in tiles if each.rows <= rows):
            across = ceil_div(shape.columns // (1 + shape.gated), tile.columns)
            if across * (rows // tile.rows) <= limits.multiprocessors:
                break
        turn = ((1 + shape.gated) * tile.columns + tile.rows) * tile.depth * 2
        return replace(tile, stages=max(1, min(tile.stages, (limits.shared_memory - 1024) // turn)))

    def experts(
        self, shape: ExpertsShape, tokens: int, limits: DeviceLimits
    ) -> tuple[ExpertTile, ExpertTile]:
        """The tiles of an expert's two products, with equal rows. A few serve every batch."""
        load = tokens * shape.top_k / shape.experts
        if tokens == 1 or (tokens == 2 and load <= 0.25):  # few tokens share an expert
            return _UNGROUPED
        up, down = next(tiles for most, tiles in _EXPERTS.items() if most is None or load <= most)
        return _fit_expert_tile(up, 2, shape, limits), _fit_expert_tile(down, 1, shape, limits)

    def routing(self, experts: int, tokens: int, limits: DeviceLimits) -> tuple[int, int]:
        """The tokens and the warps of a program. Within one warp, reductions need no barrier."""
        return 1, max(1, experts // 512)

    def vocabulary(self, size: int, limits: DeviceLimits) -> RowTile:
        """The chunk of one row of logits that a program holds at once; at least 64."""
        return RowTile(1, min(max(next_power_of_2(size), 256), 4096), warps=8)


class InterpreterTiles(TilePolicy):
    """The interpreter's time goes with the number of programs, so its tiles are few and large."""

    def rows(self, width: int, count: int, limits: DeviceLimits, *, whole: bool) -> RowTile:
        columns = next_power_of_2(width)
        return RowTile(min(next_power_of_2(count), max(1, (1 << 18) // columns)), columns, 1)

    def decode(self, shape: AttentionShape, query_len: int, limits: DeviceLimits) -> AttentionTile:
        rows = min(max(16, next_power_of_2(shape.group * query_len)), MAX_DECODE_ROWS)
        return AttentionTile(rows, 128, warps=1, stages=1, programs=1, min_split=1024)

    def prefill(self, shape: AttentionShape, limits: DeviceLimits) -> AttentionTile:
        return _prefill(256, 128, stages=1, programs=1)

    def merge(self, shape: AttentionShape, tile: AttentionTile, limits: DeviceLimits) -> MergeTile:
        return MergeTile(tile.rows, parts=4, warps=1)

    def invariant_product(
        self, shape: ProductShape, rows: int, limits: DeviceLimits
    ) -> ProductTile:
        """NumPy's order of summing depends on the tile, so there is one."""
        columns, depth = (min(max(next_power_of_2(size), 16), 1024) for size in shape[:2])
        return ProductTile(64, columns, depth, warps=1)

    def experts(
        self, shape: ExpertsShape, tokens: int, limits: DeviceLimits
    ) -> tuple[ExpertTile, ExpertTile]:
        rows = 1 if tokens == 1 else min(max(next_power_of_2(tokens), 16), 256)
        hidden, inner = (min(next_power_of_2(size), 1024) for size in (shape.hidden, shape.inner))
        columns = min(hidden, (1 << 20) // (inner * next_power_of_2(shape.top_k)))
        return ExpertTile(rows, inner, hidden, 1), ExpertTile(rows, columns, inner, 1)

    def routing(self, experts: int, tokens: int, limits: DeviceLimits) -> tuple[int, int]:
        return min(next_power_of_2(tokens), 256), 1

    def vocabulary(self, size: int, limits: DeviceLimits) -> RowTile:
        return RowTile(1, min(max(next_power_of_2(size), 64), 1 << 18), warps=1)


@functools.cache
def _row_tile(width: int, whole: bool) -> RowTile:
    columns = next_power_of_2(width) if whole else min(next_power_of_2(width), 1024)
    rows = max(1, 1024 // columns)
    return RowTile(rows, columns, warps=min(16, rows * columns // 256))


def _table_key(shape: AttentionShape) -> int:
    return max(64, padded_head_size(max(shape.key_parts[0], shape.value_size)))


def _latent_tile(shape: AttentionShape, rows: int, limits: DeviceLimits) -> AttentionTile:
    if limits.arch == "sm_90" and shape.dtype.itemsize == 2:
        # An FP8 cache takes the portable kernel, where 64 rows spill out of the registers.
        tile = replace(_HOPPER_LATENT, rows=min(rows, 32) if shape.fp8_cache else rows)
    else:
        tile = replace(_DECODE[512], rows=min(rows, 32))
    return fit_attention_tile(tile, shape, limits)


@functools.cache
def _fit_expert_tile(
    tile: ExpertTile, weights: int, shape: ExpertsShape, limits: DeviceLimits
) -> ExpertTile:
    if shape.dtype.itemsize == 4:
        return replace(tile, rows=min(tile.rows, 32), columns=32, depth=32, warps=4, stages=1)
    turn = (weights * tile.columns + tile.rows) * tile.depth * shape.dtype.itemsize
    return replace(tile, stages=max(1, min(tile.stages, (limits.shared_memory - 1024) // turn)))


def attention_shared_memory(tile: AttentionTile, shape: AttentionShape) -> int:
    """An upper bound on a program's shared memory, which the compile checks hold to account."""
    main, rest, values = shape.tile_columns
    key_width, value_width = main + rest * bool(shape.key_parts[1]), 0 if shape.latent else values
    buffers = tile.stages if tile.lookahead else (tile.stages + 1) // 2
    elements = tile.rows * key_width + buffers * tile.keys * (key_width + value_width)
    return elements * shape.dtype.itemsize + 3 * 1024


@functools.cache
def fit_attention_tile(
    tile: AttentionTile, shape: AttentionShape, limits: DeviceLimits
) -> AttentionTile:
    """Shrink `tile` until it fits the device's shared memory."""
    if shape.dtype.itemsize == 4:
        # Exact fp32 products run outside the matrix units, with their operands in registers.
        tile = replace(tile, rows=min(tile.rows, 32), keys=min(tile.keys, 32))
        tile = replace(tile, warps=max(tile.warps, 4), stages=1, max_registers=None)
    while attention_shared_memory(tile, shape) > limits.shared_memory:
        if tile.stages > 2:
            tile = replace(tile, stages=2)
        elif tile.rows > max(tile.keys, 16):
            tile = replace(tile, rows=tile.rows // 2)
        elif tile.keys > 16:
            tile = replace(tile, keys=tile.keys // 2)
        else:
            return replace(tile, stages=1)
    return tile
