"""Shared prefixes: the memory that they take, and the launches that plan them.

A pass of its own reads each group's common keys for all members at once, and leaves its results in
the members' scratch slots. To the decode pass and its merge they are the first parts of a split.
"""

import torch

from vllm_plugin.ops.attention.buffers import PassBuffers, count_lanes, make_table
from vllm_plugin.ops.attention.cascade_kernels import (
    choose_depths_kernel,
    divide_prefixes_kernel,
    form_groups_kernel,
)
from vllm_plugin.ops.attention.tiles import AttentionTile
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import AttentionShape, ceil_div, next_power_of_2

MOST_REQUESTS = 1024  # A program that plans holds a number for each.


class SharedPrefixes:
    def __init__(
        self,
        shape: AttentionShape,
        tiles: tuple[AttentionTile, AttentionTile],
        runtime: Runtime,
        sizes: tuple[int, int, int],
        device: torch.device,
    ) -> None:
        """The tiles are this pass's and decode's; the sizes requests, decode tiles and a block."""
        (self.tile, decode), (requests, decode_tiles, self.block_size) = tiles, sizes
        self._shape, self._lanes = shape, count_lanes(shape, self.tile, runtime)
        self.max_requests = min(requests, MOST_REQUESTS)
        self._width = max(16, next_power_of_2(self.max_requests))
        self._groups, self.followers, self.members = (
            make_table(self._width, device) for _ in range(3)
        )
        self.items = make_table(self.most_items(self.max_requests), device)
        # A member has a slot from each pass, and one more for each further part of its prefix.
        slots = 2 * self.max_requests + self._lanes * ceil_div(self.tile.rows, shape.group)
        self.decode = PassBuffers(shape, decode, runtime, decode_tiles, device, slots, shape.group)

    def most_items(self, requests: int) -> int:
        """A group has at least two members, and wastes less than a tile."""
        return requests * self._shape.group // self.tile.rows + requests // 2 + self._lanes

    def plan(
        self, query_start_loc: torch.Tensor, seq_lens: torch.Tensor, block_table: torch.Tensor
    ) -> None:
        requests, tile = seq_lens.shape[0], self.tile
        # Both passes take whole turns, so they meet at a multiple of each one's.
        unit = max(tile.keys, self.decode.tile.keys)
        batch = query_start_loc, seq_lens, block_table, self._groups, requests
        sizes = block_table.stride(0), self.block_size, unit, self._width
        choose_depths_kernel[(requests,)](*batch, *sizes)
        form_groups_kernel[(requests,)](*batch, *sizes)
        divide_prefixes_kernel[(requests,)](
            self._groups, self.followers, self.items, requests, self._lanes,
            self._shape.group, tile.rows, tile.keys, tile.min_split, self._width,
        )  # fmt: skip
