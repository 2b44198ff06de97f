"""Tiles of the Hopper kernels for experts."""

from vllm_plugin.ops.matmul.hopper.tiles import (
    MAX_STAGED_K,
    SMALL_M,
    WIDE,
    PersistentTile,
    SmallMTile,
)
from vllm_plugin.ops.shapes import next_power_of_2

MAX_SUMMED_IDS = 16  # The kernel that sums a token's experts gives each a warp.

# BLOCK_M, by the most tokens that an expert gets on average.
_FP8_BLOCK_MS = {0.25: 1, 1: SMALL_M, 48: 64, None: 128}
_FOUR_BIT_BLOCK_MS = {0.25: 1, 2: SMALL_M, 8: 16, 20: 32, 48: 64, None: 128}
# By BLOCK_M: the tile of gate and up, then that of down.
FP8_EXPERTS = {
    64: (WIDE[0], PersistentTile(64, 128, 1, 1, 4, 128, 2, 0.0)),
    128: (WIDE[1], WIDE[1]),
}
FOUR_BIT_EXPERTS = {
    16: PersistentTile(16, 64, 1, 3, 6, 64, 2, 0.0),
    32: PersistentTile(32, 64, 1, 3, 8, 128, 1, 0.0),
    64: PersistentTile(64, 64, 1, 3, 6, 128, 1, 0.0),
    128: PersistentTile(128, 64, 1, 3, 4, 128, 1, 0.0),
}


def choose_block_m(fp8: bool, tokens: int, top_k: int, experts: int) -> int:
    """Choose how many of an expert's tokens share a tile. With 1, they are not sorted."""
    if tokens == 1:
        return 1
    block_ms, mean = _FP8_BLOCK_MS if fp8 else _FOUR_BIT_BLOCK_MS, tokens * top_k / experts
    return next(block_m for most, block_m in block_ms.items() if most is None or mean <= most)


def choose_tile(
    fp8: bool, k: int, gated: bool, block_m: int, top_k: int
) -> SmallMTile | PersistentTile:
    """Choose the tile of one of an expert's two matmuls."""
    if block_m > SMALL_M:
        return FP8_EXPERTS[block_m][not gated] if fp8 else FOUR_BIT_EXPERTS[block_m]
    if block_m > 1:
        return SmallMTile(32, 4, 128, stages=3) if fp8 else SmallMTile(32, 4, 128)
    if not gated:
        return SmallMTile(16, max(8, next_power_of_2(top_k)), 128, stages=4, prefetch=2048)
    return SmallMTile(16, 4, 80 if k <= 4096 else 128, k <= MAX_STAGED_K, stages=4)
