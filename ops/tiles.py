"""The tile policy: pure functions of a layer's shape and the device's limits.

A batch may only pick among a few tiles that start-up compiles, or it would compile a new kernel.
Each op's built-in tiles are in `tiles.py` in its folder.
"""

import functools
from dataclasses import dataclass

import torch

from vllm_plugin.ops.attention.tiles import (
    MAX_DECODE_ROWS,
    AttentionTile,
    MergeTile,
    cascade_tile,
    decode_tile,
    merge_tile,
    prefill_tile,
)
from vllm_plugin.ops.limits import DeviceLimits
from vllm_plugin.ops.linear_attention.layer import DeltaNetShape
from vllm_plugin.ops.linear_attention.tiles import DeltaNetTile, delta_net_tile
from vllm_plugin.ops.lora.tiles import LoraTile, lora_tile
from vllm_plugin.ops.matmul.hopper import expert_tiles as hopper_expert_tiles
from vllm_plugin.ops.matmul.hopper import tiles as hopper_tiles
from vllm_plugin.ops.matmul.hopper.tiles import PersistentTile, SmallMTile
from vllm_plugin.ops.matmul.quantised import tiles as quantised_tiles
from vllm_plugin.ops.matmul.quantised.tiles import (
    QuantisedMatmulShape,
    QuantisedShape,
    QuantisedTile,
)
from vllm_plugin.ops.matmul.tiles import ProductTile, invariant_tile
from vllm_plugin.ops.moe.tiles import ExpertTile, expert_tiles
from vllm_plugin.ops.shapes import AttentionShape, ExpertsShape, ProductShape, next_power_of_2

__all__ = [
    "AnyQuantisedTile",
    "AttentionTile",
    "DeltaNetTile",
    "ExpertTile",
    "InterpreterTiles",
    "LoraTile",
    "MergeTile",
    "PersistentTile",
    "ProductTile",
    "QuantisedMatmulShape",
    "QuantisedShape",
    "QuantisedTile",
    "RowTile",
    "SmallMTile",
    "TilePolicy",
]

AnyQuantisedTile = QuantisedTile | SmallMTile | PersistentTile


@dataclass(frozen=True)
class RowTile:
    """The tile of a row-wise kernel: a norm, an activation, rotary embedding or a cache write."""

    rows: int
    columns: int
    warps: int


class TilePolicy:
    """The tiles for a GPU. A target subclasses this to change them."""

    def rows(self, width: int, count: int, limits: DeviceLimits, *, whole: bool) -> RowTile:
        """Choose a tile over `count` rows of `width`. `whole` keeps each row in one program.

        Only a target that compiles nothing may look at `count`.
        """
        return _row_tile(width, whole)

    def decode(self, shape: AttentionShape, query_len: int, limits: DeviceLimits) -> AttentionTile:
        """Choose the tile for requests of up to `query_len` tokens, bound by reading keys."""
        return decode_tile(shape, query_len, limits)

    def prefill(self, shape: AttentionShape, limits: DeviceLimits) -> AttentionTile:
        """Choose the tile for all longer requests."""
        return prefill_tile(shape, limits)

    def shared(self, shape: AttentionShape, limits: DeviceLimits) -> AttentionTile | None:
        """Choose cascade attention's tile. With None, each request reads its own prefix."""
        return cascade_tile(shape, limits)

    def merge(self, shape: AttentionShape, tile: AttentionTile, limits: DeviceLimits) -> MergeTile:
        """Choose the tile that merges `tile`'s KV splits: few rows of many partials for decode."""
        return merge_tile(shape, tile)

    def delta_net(
        self, shape: DeltaNetShape, dtype: torch.dtype, limits: DeviceLimits
    ) -> DeltaNetTile:
        """Choose the gated delta net's chunk and launch options."""
        return delta_net_tile(shape, dtype, limits)

    def product(self, shape: ProductShape, rows: int, limits: DeviceLimits) -> ProductTile | None:
        """Choose the matmul tile for an M of up to `rows`, or None for torch's matmul.

        Which is faster has to be measured, so tiles come from `vllm-plugin tune` alone.
        """
        return None

    def invariant_product(
        self, shape: ProductShape, rows: int, limits: DeviceLimits
    ) -> ProductTile:
        """Choose the batch-invariant matmul's tile. Any M takes that of the next power of two."""
        return invariant_tile(shape, rows, limits)

    def quantised_block_m(self, m: float, dtype: torch.dtype, limits: DeviceLimits) -> int:
        """Choose the portable quantised matmul's BLOCK_M, a power of two of at least 8."""
        return quantised_tiles.choose_block_m(m, dtype, limits)

    def quantised(
        self, shape: QuantisedShape, block_m: int, limits: DeviceLimits, *, quantise_output: bool
    ) -> QuantisedTile:
        """Choose the rest of that kernel's tile, which must keep `block_m`.

        To quantise its output, its BLOCK_N must be a multiple of 256.
        """
        return quantised_tiles.choose_tile(shape, block_m, limits, quantise_output)

    def dequantise_block_n(self, limits: DeviceLimits) -> int:
        """Choose BLOCK_N for the kernel that dequantises a whole weight."""
        return quantised_tiles.dequantise_block_n(limits)

    def hopper_product(
        self, shape: ProductShape, m: int, limits: DeviceLimits
    ) -> PersistentTile | None:
        """Choose the tile for a gated plain weight, where `product` has none. None is torch's."""
        return hopper_tiles.plain_tile(m, shape.columns, limits.multiprocessors)

    def hopper_small_m(self, shape: QuantisedShape, m: int, limits: DeviceLimits) -> SmallMTile:
        """Choose the tile of Hopper's quantised matmul for an M of up to 8."""
        return hopper_tiles.small_m_tile(shape.format, m == 1, shape.n, shape.k)

    def hopper_persistent(
        self, shape: QuantisedShape, m: int, limits: DeviceLimits
    ) -> PersistentTile:
        """Choose the tile of Hopper's quantised matmul for a larger M."""
        return hopper_tiles.persistent_tile(
            shape.format, shape.block_scales, m, shape.n, shape.k, limits.multiprocessors
        )

    def hopper_fused_quant(
        self, shape: QuantisedShape, m: int, limits: DeviceLimits
    ) -> PersistentTile | None:
        """Choose a `wide` tile that quantises a gated output, or None for a separate kernel."""
        return hopper_tiles.fused_quant_tile(
            shape.block_scales, m, shape.n, shape.k, limits.multiprocessors
        )

    def hopper_experts_block_m(
        self, shape: QuantisedShape, tokens: int, top_k: int, experts: int, limits: DeviceLimits
    ) -> int:
        """Choose BLOCK_M for quantised experts on Hopper. `shape` is one expert's gate and up.

        1 and 8 take the small-M kernel, and more the persistent one.
        """
        return hopper_expert_tiles.choose_block_m(shape, tokens, top_k, experts)

    def hopper_experts(
        self, shape: QuantisedShape, block_m: int, top_k: int, limits: DeviceLimits, *, gated: bool
    ) -> SmallMTile | PersistentTile:
        """Choose the tile of one of those experts' matmuls, which must keep `block_m`.

        At 1, the down projection needs a warp for each top-k id, and stages no row.
        """
        return hopper_expert_tiles.choose_tile(shape, gated, block_m, top_k)

    def tuned_quantised(
        self, shape: QuantisedMatmulShape, max_m: int, limits: DeviceLimits
    ) -> AnyQuantisedTile | None:
        """Choose a dense quantised matmul's tile for an M bucket, as `vllm-plugin tune` does.

        It replaces the tile of `quantised`, `hopper_small_m` or `hopper_persistent`, which None
        keeps. Experts and matmuls that quantise their output do not ask.
        """
        return None

    def experts(
        self, shape: ExpertsShape, tokens: int, limits: DeviceLimits
    ) -> tuple[ExpertTile, ExpertTile]:
        """Choose the tiles of an expert's two matmuls, with equal BLOCK_M.

        A few must serve every batch.
        """
        return expert_tiles(shape, tokens, limits)

    def lora(self, tokens: int, dtype: torch.dtype, limits: DeviceLimits) -> LoraTile:
        """Choose the tiles of LoRA's shrink and expand. One must serve all batches above 64."""
        return lora_tile(tokens, dtype)

    def routing(self, experts: int, tokens: int, limits: DeviceLimits) -> tuple[int, int]:
        """Choose a program's tokens and warps. Within one warp, reductions need no barrier."""
        return 1, max(1, experts // 512)

    def vocabulary(self, size: int, limits: DeviceLimits) -> RowTile:
        """Choose the chunk of one row of logits that a program holds at once; at least 64."""
        return RowTile(1, min(max(next_power_of_2(size), 256), 4096), warps=8)


class InterpreterTiles(TilePolicy):
    """Few and large tiles, since the interpreter's time goes with the number of programs."""

    def rows(self, width: int, count: int, limits: DeviceLimits, *, whole: bool) -> RowTile:
        columns = next_power_of_2(width)
        return RowTile(min(next_power_of_2(count), max(1, (1 << 18) // columns)), columns, 1)

    def decode(self, shape: AttentionShape, query_len: int, limits: DeviceLimits) -> AttentionTile:
        rows = min(max(16, next_power_of_2(shape.group * query_len)), MAX_DECODE_ROWS)
        return AttentionTile(rows, 128, warps=1, stages=1, programs=1, min_split=1024)

    def prefill(self, shape: AttentionShape, limits: DeviceLimits) -> AttentionTile:
        return AttentionTile(256, 128, 8, stages=1, programs=1, min_split=512, unmasked_loop=True)

    def merge(self, shape: AttentionShape, tile: AttentionTile, limits: DeviceLimits) -> MergeTile:
        return MergeTile(tile.rows, parts=4, warps=1)

    def invariant_product(
        self, shape: ProductShape, rows: int, limits: DeviceLimits
    ) -> ProductTile:
        """Return one tile for every M, since NumPy's order of summing depends on the tile."""
        block_n, block_k = (min(max(next_power_of_2(size), 16), 1024) for size in shape[:2])
        return ProductTile(64, block_n, block_k, warps=1)

    def experts(
        self, shape: ExpertsShape, tokens: int, limits: DeviceLimits
    ) -> tuple[ExpertTile, ExpertTile]:
        rows = 1 if tokens == 1 else min(max(next_power_of_2(tokens), 16), 256)
        hidden, inner = (min(next_power_of_2(size), 1024) for size in (shape.hidden, shape.inner))
        columns = min(hidden, (1 << 20) // (inner * next_power_of_2(shape.top_k)))
        return ExpertTile(rows, inner, hidden, 1), ExpertTile(rows, columns, inner, 1)

    def lora(self, tokens: int, dtype: torch.dtype, limits: DeviceLimits) -> LoraTile:
        return LoraTile(min(max(next_power_of_2(tokens), 16), 256), 2048, 512, splits=1, warps=1)

    def routing(self, experts: int, tokens: int, limits: DeviceLimits) -> tuple[int, int]:
        return min(next_power_of_2(tokens), 256), 1

    def vocabulary(self, size: int, limits: DeviceLimits) -> RowTile:
        return RowTile(1, min(max(next_power_of_2(size), 64), 1 << 18), warps=1)


@functools.cache
def _row_tile(width: int, whole: bool) -> RowTile:
    columns = next_power_of_2(width) if whole else min(next_power_of_2(width), 1024)
    rows = max(1, 1024 // columns)
    return RowTile(rows, columns, warps=min(16, rows * columns // 256))
