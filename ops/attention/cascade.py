"""Cascade attention: its buffers, and the launches that plan it.

A pass of its own reads each group's shared prefix for all members at once, and writes the members'
partials. The decode pass and its merge treat those as the first splits of split-KV.
"""

import torch

from vllm_plugin.ops.attention.buffers import PassBuffers, count_tiles_per_wave, make_table
from vllm_plugin.ops.attention.cascade_kernels import (
    choose_depths_kernel,
    form_groups_kernel,
    split_prefixes_kernel,
)
from vllm_plugin.ops.attention.tiles import AttentionTile
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import AttentionShape, ceil_div, next_power_of_2

MAX_CASCADE_REQUESTS = 1024  # A plan kernel's program holds a value for each.


class CascadePlanner:
    """The tables of the shared-prefix pass, and the buffers of the decode pass that follows it."""

    def __init__(
        self,
        shape: AttentionShape,
        tiles: tuple[AttentionTile, AttentionTile],
        runtime: Runtime,
        sizes: tuple[int, int, int],
        device: torch.device,
    ) -> None:
        """Allocate for `tiles`, which are the prefix pass's and the decode pass's.

        `sizes` is the most requests, the most decode query tiles, and the cache's block size.
        """
        (self.tile, decode), (requests, decode_tiles, self.block_size) = tiles, sizes
        self._shape, self._tiles_per_wave = shape, count_tiles_per_wave(shape, self.tile, runtime)
        self.max_requests = min(requests, MAX_CASCADE_REQUESTS)
        self._block_requests = max(16, next_power_of_2(self.max_requests))
        self._groups, self.prefixes, self.members = (
            make_table(self._block_requests, device) for _ in range(3)
        )
        self.work_tiles = make_table(self.max_work_tiles(self.max_requests), device)
        # A member has a partial from each pass, and one for each further split of its prefix.
        partials = 2 * self.max_requests + self._tiles_per_wave * ceil_div(
            self.tile.rows, shape.group
        )
        self.decode = PassBuffers(
            shape, decode, runtime, decode_tiles, device, partials, shape.group
        )

    def max_work_tiles(self, requests: int) -> int:
        """Bound the work tiles. A group has at least two members, and pads less than one tile."""
        return requests * self._shape.group // self.tile.rows + requests // 2 + self._tiles_per_wave

    def plan(
        self, query_start_loc: torch.Tensor, seq_lens: torch.Tensor, block_table: torch.Tensor
    ) -> None:
        """Find the groups and write the prefix pass's work tiles, on the device."""
        requests, tile = seq_lens.shape[0], self.tile
        # Both passes take whole K/V steps, so a prefix ends at a multiple of each one's BLOCK_N.
        alignment = max(tile.keys, self.decode.tile.keys)
        batch = query_start_loc, seq_lens, block_table, self._groups, requests
        sizes = block_table.stride(0), self.block_size, alignment, self._block_requests
        choose_depths_kernel[(requests,)](*batch, *sizes)
        form_groups_kernel[(requests,)](*batch, *sizes)
        split_prefixes_kernel[(requests,)](
            self._groups, self.prefixes, self.work_tiles, requests, self._tiles_per_wave,
            self._shape.group, tile.rows, tile.keys, tile.min_split, self._block_requests,
        )  # fmt: skip
