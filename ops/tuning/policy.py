"""Tile policies that read a table."""

import functools
import math
from dataclasses import replace
from pathlib import Path

from vllm_plugin.ops.attention.tiles import fit_attention_tile
from vllm_plugin.ops.limits import DeviceLimits
from vllm_plugin.ops.policies import WrappedTiles
from vllm_plugin.ops.shapes import AttentionShape, ProductShape, ceil_div
from vllm_plugin.ops.tiles import (
    AnyQuantisedTile,
    AttentionTile,
    ProductTile,
    QuantisedMatmulShape,
    TilePolicy,
)
from vllm_plugin.ops.tuning.table import Table

# A split tile with more stages keeps a multiprocessor to itself. That spreads its programs evenly,
# but would make a wider matmul wait for a second wave.
_SHARING_STAGES = 4


class TunedTiles(WrappedTiles):
    """A policy that takes the table's tile for the shapes that it has, and `base`'s otherwise."""

    def __init__(self, base: TilePolicy, table: Table) -> None:
        super().__init__(base)
        self.table = table

    def product(self, shape: ProductShape, rows: int, limits: DeviceLimits) -> ProductTile | None:
        choice = self.table.products.get((shape, rows))
        return self.base.product(shape, rows, limits) if choice is None else choice.tile

    def tuned_quantised(
        self, shape: QuantisedMatmulShape, max_m: int, limits: DeviceLimits
    ) -> AnyQuantisedTile | None:
        choice = self.table.quantised.get((shape, max_m))
        return (choice and choice.tile) or self.base.tuned_quantised(shape, max_m, limits)

    def decode(self, shape: AttentionShape, query_len: int, limits: DeviceLimits) -> AttentionTile:
        tile = self._attention(shape, "decode", limits) if query_len == 1 else None
        return tile or self.base.decode(shape, query_len, limits)

    def prefill(self, shape: AttentionShape, limits: DeviceLimits) -> AttentionTile:
        return self._attention(shape, "prefill", limits) or self.base.prefill(shape, limits)

    def _attention(
        self, shape: AttentionShape, name: str, limits: DeviceLimits
    ) -> AttentionTile | None:
        choice = self.table.attention.get((shape, name))
        if choice is None or choice.tile is None:
            return None
        tile = fit_attention_tile(choice.tile, shape, limits)
        if 16 * tile.warps > tile.rows:  # Warps share rows, so P = softmax(S) is in shared memory.
            p_bytes = tile.rows * tile.keys * shape.dtype.itemsize
            limits = replace(limits, shared_memory=limits.shared_memory - p_bytes)
        return fit_attention_tile(tile, shape, limits)


class _ShippedTiles(TunedTiles):
    """A shipped table's policy: an untuned matmul takes the nearest tuned one's of its kind."""

    def __init__(self, table: Table) -> None:
        super().__init__(TilePolicy(), table)
        self._nearest = functools.cache(self._find_nearest)

    def product(self, shape: ProductShape, rows: int, limits: DeviceLimits) -> ProductTile | None:
        tile = self._nearest(shape, rows)
        if tile is None or tile.splits == 1:
            return tile
        if tile.splits * ceil_div(shape.columns, tile.columns) <= limits.multiprocessors:
            return tile
        return replace(tile, stages=min(tile.stages, _SHARING_STAGES))

    def _find_nearest(self, shape: ProductShape, rows: int) -> ProductTile | None:
        def kind(of: ProductShape) -> tuple[int, bool, bool]:
            return of.dtype.itemsize, of.norm or of.gated, of.gated

        def distance(other: ProductShape) -> float:
            ratios = other.columns / shape.columns, other.depth / shape.depth
            return math.hypot(*map(math.log, ratios))

        matmuls = self.table.products
        same_kind = [
            other for other, bucket in matmuls if bucket == rows and kind(other) == kind(shape)
        ]
        return matmuls[min(same_kind, key=distance), rows].tile if same_kind else None


@functools.cache
def built_in_tiles(limits: DeviceLimits) -> TilePolicy:
    """Return the default policy, with the table shipped for this architecture if there is one."""
    path = Path(__file__).with_name(f"{limits.arch}.json")
    return _ShippedTiles(Table.load(path)) if path.exists() else TilePolicy()
