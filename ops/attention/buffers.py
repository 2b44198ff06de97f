"""The device memory of a plan's passes."""

import torch

from vllm_plugin.ops.attention.records import RECORD_WIDTH
from vllm_plugin.ops.attention.tiles import AttentionTile
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import AttentionShape


def make_table(records: int, device: torch.device) -> torch.Tensor:
    """Allocate a table of `records` records and a header."""
    return torch.empty((records + 1, RECORD_WIDTH), dtype=torch.int32, device=device)


def count_tiles_per_wave(shape: AttentionShape, tile: AttentionTile, runtime: Runtime) -> int:
    """Return how many work tiles the device runs at once, for each KV head."""
    return max(1, runtime.limits.multiprocessors * tile.programs // shape.kv_heads)


class PassBuffers:
    """One pass's tables and split-KV scratch. By default a partial holds a whole query tile."""

    def __init__(
        self,
        shape: AttentionShape,
        tile: AttentionTile,
        runtime: Runtime,
        max_tiles: int,
        device: torch.device,
        extra_partials: int = 0,
        partial_rows: int | None = None,
    ) -> None:
        self.tile, self.partial_rows = tile, partial_rows or tile.rows
        self.merge_tile = runtime.tiles.merge(shape, tile, runtime.limits)
        self.tiles_per_wave = count_tiles_per_wave(shape, tile, runtime)
        self.work_tiles = make_table(max_tiles + self.tiles_per_wave, device)
        self.merges = make_table(self.tiles_per_wave + extra_partials, device)
        rows = (self.tiles_per_wave + extra_partials, shape.kv_heads, self.partial_rows)
        self.partials = torch.empty((*rows, shape.value_size), dtype=torch.float32, device=device)
        self.partial_lse = torch.empty(rows, dtype=torch.float32, device=device)
