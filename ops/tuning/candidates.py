"""The candidate tiles that a sweep tries."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from vllm_plugin.ops.attention.tiles import fit_attention_tile
from vllm_plugin.ops.limits import DeviceLimits
from vllm_plugin.ops.matmul.hopper import tiles as hopper
from vllm_plugin.ops.matmul.quantised import tiles as portable
from vllm_plugin.ops.shapes import AttentionShape, ProductShape, ceil_div, next_power_of_2
from vllm_plugin.ops.tiles import (
    AnyQuantisedTile,
    AttentionTile,
    PersistentTile,
    ProductTile,
    QuantisedMatmulShape,
    QuantisedShape,
    QuantisedTile,
    SmallMTile,
)

# For M = 1: (BLOCK_N, BLOCK_K, warps)
_GEMV = [
    (4, 256, 1), (2, 512, 2), (4, 512, 2), (8, 512, 2), (8, 512, 4), (16, 512, 4), (2, 1024, 4),
    (4, 1024, 2), (4, 1024, 4), (8, 1024, 4), (2, 2048, 4), (2, 2048, 8), (4, 2048, 4),
    (8, 256, 1), (8, 1024, 8), (16, 256, 2), (4, 512, 4), (2, 1024, 2), (2, 512, 1), (2, 256, 1),
]  # fmt: skip
# For M up to 16, and above: (BLOCK_N, BLOCK_K, warps, stages, split of a K step among warps)
_SMALL_M = [
    (16, 256, 4, 4, 4), (16, 512, 4, 4, 4), (16, 1024, 8, 3, 8), (32, 256, 4, 4, 4),
    (32, 512, 4, 4, 4), (32, 256, 4, 5, 1), (64, 128, 4, 4, 1), (64, 256, 4, 4, 1),
    (128, 64, 4, 5, 1), (128, 128, 8, 4, 1),
]  # fmt: skip
_LARGER_M = [
    (16, 256, 4, 4, 4), (32, 256, 4, 4, 4), (32, 256, 4, 4, 1), (64, 64, 4, 6, 1),
    (64, 128, 4, 4, 1), (64, 128, 4, 6, 1), (64, 256, 4, 3, 1), (128, 64, 4, 4, 1),
    (128, 128, 8, 4, 1),
]  # fmt: skip
_SPLIT_K = [(64, 128, 4, 4), (64, 128, 4, 6), (128, 64, 4, 4), (128, 64, 8, 7), (128, 128, 8, 4)]
MAX_SPLITS = 16


def matmul_tiles(shape: ProductShape, rows: int, limits: DeviceLimits) -> Iterator[ProductTile]:
    """Yield the matmul tiles to try for M up to `rows`."""
    if limits.arch == "interpreter":
        block_n, block_k = (min(max(next_power_of_2(size), 16), 1024) for size in shape[:2])
        yield ProductTile(rows, block_n, block_k, warps=1)
        return
    if rows == 1:
        yield from (ProductTile(1, *sizes) for sizes in _GEMV if sizes[1] < 2 * shape.depth)
        return
    prefetches = (0, 256, 1024) if limits.dependent_launch else (0,)
    norms = (True, False) if shape.norm else (False,)
    tiles = [
        ProductTile(rows, *sizes, fused_norm=fused)
        for sizes, fused in itertools.product(_LARGER_M if rows > 16 else _SMALL_M, norms)
    ]
    for tile, prefetch in itertools.product(
        [*tiles, *_split_tiles(shape, rows, limits)], prefetches
    ):
        stage_bytes = (tile.stages - 1) * (tile.columns + rows) * tile.depth * shape.dtype.itemsize
        if stage_bytes <= 0.75 * limits.shared_memory:  # the rest is for the compiler's own use
            yield replace(tile, prefetch=prefetch)


def _split_tiles(shape: ProductShape, rows: int, limits: DeviceLimits) -> Iterator[ProductTile]:
    """Yield tiles that split K into one or two programs for each multiprocessor."""
    for sizes in () if shape.gated or rows < 16 else _SPLIT_K:
        tile = ProductTile(rows, *sizes, fused_norm=False)
        most = min(shape.depth // (2 * tile.depth), MAX_SPLITS)
        programs = limits.multiprocessors, 2 * limits.multiprocessors
        counts = {min(each // ceil_div(shape.columns, tile.columns), most) for each in programs}
        yield from (replace(tile, splits=splits) for splits in sorted(counts) if splits > 1)


def quantised_tiles(
    shape: QuantisedMatmulShape, max_m: int, limits: DeviceLimits
) -> Sequence[AnyQuantisedTile]:
    """List the tiles to try for a dense quantised matmul with M up to `max_m`."""
    if shape.hopper:
        return hopper_tiles(shape, max_m)
    tile = built_in_portable_tile(shape, max_m, limits)
    if limits.arch == "interpreter":
        return [tile._replace(block_n=tile.block_n // 2)]
    sizes = itertools.product((tile.block_n // 2, tile.block_n, 2 * tile.block_n), (4, 8))
    neighbours = [tile._replace(block_n=block_n, warps=warps) for block_n, warps in sizes]
    neighbours += [tile._replace(stages=tile.stages + step) for step in (-1, 1)]
    return [each for each in neighbours if each != tile]


def built_in_portable_tile(
    shape: QuantisedMatmulShape, max_m: int, limits: DeviceLimits
) -> QuantisedTile:
    """Return the tile that the portable kernel takes for this case without a table."""
    block_m = portable.choose_block_m(max_m, shape.dtype, limits)
    if shape.fp8_inputs:
        block_m = max(block_m, portable.MIN_FP8_BLOCK_M)
    layer = QuantisedShape(*shape[:4], shape.fp8_inputs, shape.group > 0)
    return portable.choose_tile(layer, block_m, limits, False)._replace(fp8_inputs=shape.fp8_inputs)


def hopper_tiles(shape: QuantisedMatmulShape, max_m: int) -> Sequence[SmallMTile | PersistentTile]:
    """List the tiles of Hopper's kernel for this case. A table may hold no others.

    The persistent kernel's are whole built-in tiles, since one whose registers do not add up
    would hang. The small-M kernel's recombine the values of built-in ones.
    """
    if max_m > hopper.SMALL_M:
        if shape.format.bits == 8:
            return hopper.BLOCKS_TO_64 if shape.group or shape.x_group else hopper.FP8_TO_64
        tiles = dict.fromkeys(itertools.chain(*hopper.INT4_BY_ROWS.values(), hopper.INT4_BEYOND))
        return [tile for tile in tiles if max_m // 2 <= tile.block_m <= 2 * max_m]
    tile = hopper.small_m_tile(shape.format, max_m == 1, shape.n, shape.k)
    sizes = [(16, 3), (16, 4)] if tile.stages else [(16, 0), (32, 0)]
    return [
        tile._replace(block_n=block_n, warps=warps, stages=stages, prefetch=prefetch)
        for (block_n, stages), warps, prefetch in itertools.product(sizes, (4, 8), (0, 1024))
    ]


def attention_tiles(
    built_in: AttentionTile, shape: AttentionShape, limits: DeviceLimits
) -> list[AttentionTile]:
    """List the built-in tile's neighbours, each shrunk to fit the device."""
    if limits.arch == "interpreter":
        return [replace(built_in, keys=2 * built_in.keys)]
    tile, unlimited = built_in, replace(built_in, max_registers=None)
    neighbours = [
        replace(unlimited, keys=min(2 * tile.keys, 128)),
        replace(tile, keys=max(tile.keys // 2, 16)),
        replace(unlimited, warps=min(2 * tile.warps, 16)),
        replace(tile, stages=tile.stages + 1),
        replace(tile, lookahead=not tile.lookahead),
        replace(tile, programs=2 * tile.programs),
        replace(unlimited, programs=max(tile.programs // 2, 1)),
    ]
    if tile.unmasked_loop:
        neighbours.append(replace(unlimited, rows=2 * tile.rows, warps=16, programs=1))
    fitted = dict.fromkeys(fit_attention_tile(each, shape, limits) for each in neighbours)
    return [each for each in fitted if each != built_in]
