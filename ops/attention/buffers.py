"""The device memory of a plan's passes."""

import torch

from vllm_plugin.ops.attention.records import RECORD_WIDTH
from vllm_plugin.ops.attention.tiles import AttentionTile
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import AttentionShape


def make_table(records: int, device: torch.device) -> torch.Tensor:
    return torch.empty((records + 1, RECORD_WIDTH), dtype=torch.int32, device=device)


def count_lanes(shape: AttentionShape, tile: AttentionTile, runtime: Runtime) -> int:
    """The items that the device runs at once."""
    return max(1, runtime.limits.multiprocessors * tile.programs // shape.kv_heads)


class PassBuffers:
    """The tables and the scratch of one pass. By default a slot holds a whole tile."""

    def __init__(
        self,
        shape: AttentionShape,
        tile: AttentionTile,
        runtime: Runtime,
        max_tiles: int,
        device: torch.device,
        more_slots: int = 0,
        slot_rows: int | None = None,
    ) -> None:
        self.tile, self.slot_rows = tile, slot_rows or tile.rows
        self.merge_tile = runtime.tiles.merge(shape, tile, runtime.limits)
        self.lanes = count_lanes(shape, tile, runtime)
        self.items = make_table(max_tiles + self.lanes, device)
        self.merges = make_table(self.lanes + more_slots, device)
        rows = (self.lanes + more_slots, shape.kv_heads, self.slot_rows)
        self.partials = torch.empty((*rows, shape.value_size), dtype=torch.float32, device=device)
        self.log_sums = torch.empty(rows, dtype=torch.float32, device=device)
