"""Tiles for a chip with few registers."""

from dataclasses import replace

from vllm_plugin.ops import AttentionShape
from vllm_plugin.ops.limits import DeviceLimits
from vllm_plugin.ops.tiles import AttentionTile, TilePolicy


class ShortTiles(TilePolicy):
    def prefill(self, shape: AttentionShape, limits: DeviceLimits) -> AttentionTile:
        # The inherited tile fits the device's shared memory, and so does one with fewer rows.
        tile = super().prefill(shape, limits)
        return replace(tile, rows=16, warps=4)
