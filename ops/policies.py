"""Tile policies that change some of another policy's choices."""

import os
from dataclasses import replace

import torch

from vllm_plugin.ops.limits import DeviceLimits
from vllm_plugin.ops.linear_attention.layer import DeltaNetShape
from vllm_plugin.ops.shapes import AttentionShape, ExpertsShape, ProductShape
from vllm_plugin.ops.tiles import (
    AnyQuantisedTile,
    AttentionTile,
    DeltaNetTile,
    ExpertTile,
    LoraTile,
    MergeTile,
    PersistentTile,
    ProductTile,
    QuantisedMatmulShape,
    QuantisedShape,
    QuantisedTile,
    RowTile,
    SmallMTile,
    TilePolicy,
)


def invariance_is_asked_for() -> bool:
    return bool(int(os.environ.get("VLLM_BATCH_INVARIANT", "0")))


class WrappedTiles(TilePolicy):
    """A policy that forwards every choice to `base`."""

    def __init__(self, base: TilePolicy) -> None:
        self.base = base

    def rows(self, width: int, count: int, limits: DeviceLimits, *, whole: bool) -> RowTile:
        return self.base.rows(width, count, limits, whole=whole)

    def decode(self, shape: AttentionShape, query_len: int, limits: DeviceLimits) -> AttentionTile:
        return self.base.decode(shape, query_len, limits)

    def prefill(self, shape: AttentionShape, limits: DeviceLimits) -> AttentionTile:
        return self.base.prefill(shape, limits)

    def shared(self, shape: AttentionShape, limits: DeviceLimits) -> AttentionTile | None:
        return self.base.shared(shape, limits)

    def merge(self, shape: AttentionShape, tile: AttentionTile, limits: DeviceLimits) -> MergeTile:
        return self.base.merge(shape, tile, limits)

    def delta_net(
        self, shape: DeltaNetShape, dtype: torch.dtype, limits: DeviceLimits
    ) -> DeltaNetTile:
        return self.base.delta_net(shape, dtype, limits)

    def product(self, shape: ProductShape, rows: int, limits: DeviceLimits) -> ProductTile | None:
        return self.base.product(shape, rows, limits)

    def invariant_product(
        self, shape: ProductShape, rows: int, limits: DeviceLimits
    ) -> ProductTile:
        return self.base.invariant_product(shape, rows, limits)

    def quantised_block_m(self, m: float, dtype: torch.dtype, limits: DeviceLimits) -> int:
        return self.base.quantised_block_m(m, dtype, limits)

    def quantised(
        self, shape: QuantisedShape, block_m: int, limits: DeviceLimits, *, quantise_output: bool
    ) -> QuantisedTile:
        return self.base.quantised(shape, block_m, limits, quantise_output=quantise_output)

    def dequantise_block_n(self, limits: DeviceLimits) -> int:
        return self.base.dequantise_block_n(limits)

    def hopper_product(
        self, shape: ProductShape, m: int, limits: DeviceLimits
    ) -> PersistentTile | None:
        return self.base.hopper_product(shape, m, limits)

    def hopper_small_m(self, shape: QuantisedShape, m: int, limits: DeviceLimits) -> SmallMTile:
        return self.base.hopper_small_m(shape, m, limits)

    def hopper_persistent(
        self, shape: QuantisedShape, m: int, limits: DeviceLimits
    ) -> PersistentTile:
        return self.base.hopper_persistent(shape, m, limits)

    def hopper_fused_quant(
        self, shape: QuantisedShape, m: int, limits: DeviceLimits
    ) -> PersistentTile | None:
        return self.base.hopper_fused_quant(shape, m, limits)

    def hopper_experts_block_m(
        self, shape: QuantisedShape, tokens: int, top_k: int, experts: int, limits: DeviceLimits
    ) -> int:
        return self.base.hopper_experts_block_m(shape, tokens, top_k, experts, limits)

    def hopper_experts(
        self, shape: QuantisedShape, block_m: int, top_k: int, limits: DeviceLimits, *, gated: bool
    ) -> SmallMTile | PersistentTile:
        return self.base.hopper_experts(shape, block_m, top_k, limits, gated=gated)

    def tuned_quantised(
        self, shape: QuantisedMatmulShape, max_m: int, limits: DeviceLimits
    ) -> AnyQuantisedTile | None:
        return self.base.tuned_quantised(shape, max_m, limits)

    def experts(
        self, shape: ExpertsShape, tokens: int, limits: DeviceLimits
    ) -> tuple[ExpertTile, ExpertTile]:
        return self.base.experts(shape, tokens, limits)

    def lora(self, tokens: int, dtype: torch.dtype, limits: DeviceLimits) -> LoraTile:
        return self.base.lora(tokens, dtype, limits)

    def routing(self, experts: int, tokens: int, limits: DeviceLimits) -> tuple[int, int]:
        return self.base.routing(experts, tokens, limits)

    def vocabulary(self, size: int, limits: DeviceLimits) -> RowTile:
        return self.base.vocabulary(size, limits)


class InvariantTiles(WrappedTiles):
    """One tile for all batches, so that one compiled kernel computes a token wherever it stands.

    Attention's tiles of keys start at whole multiples, and one that a query cannot see changes none
    of its bits. So without split-KV, neither does the way a prompt was chunked.
    """

    def decode(self, shape: AttentionShape, query_len: int, limits: DeviceLimits) -> AttentionTile:
        return self.prefill(shape, limits)

    def prefill(self, shape: AttentionShape, limits: DeviceLimits) -> AttentionTile:
        return replace(self.base.prefill(shape, limits), min_split=1 << 30, unmasked_loop=False)

    def shared(self, shape: AttentionShape, limits: DeviceLimits) -> None:
        return None

    def quantised_block_m(self, m: float, dtype: torch.dtype, limits: DeviceLimits) -> int:
        """Take the tile for 32 rows, the largest that leaves x unquantised."""
        return self.base.quantised_block_m(32, dtype, limits)

    def tuned_quantised(
        self, shape: QuantisedMatmulShape, max_m: int, limits: DeviceLimits
    ) -> None:
        return None

    def experts(
        self, shape: ExpertsShape, tokens: int, limits: DeviceLimits
    ) -> tuple[ExpertTile, ExpertTile]:
        """Take the tile for 64 tokens an expert, which reads weights at full speed for fewer."""
        return self.base.experts(shape, 64 * shape.experts // shape.top_k, limits)
