"""Tiles of the Hopper kernels for experts.

They were chosen on an H100 or an H200, among a few each, with the experts of Qwen3.5-35B and
gpt-oss-20b.
"""

from vllm_plugin.ops.matmul.hopper.tiles import (
    FP8_BEYOND,
    MAX_STAGED_K,
    SMALL_M,
    WIDE,
    PersistentTile,
    SmallMTile,
)
from vllm_plugin.ops.matmul.quantised.tiles import QuantisedShape
from vllm_plugin.ops.shapes import next_power_of_2

MAX_SUMMED_IDS = 16  # The kernel that sums a token's experts gives each a warp.

# BLOCK_M, by the most tokens that an expert gets on average.
_EIGHT_BIT_BLOCK_MS = {0.25: 1, 2: SMALL_M, 48: 64, None: 128}
_BLOCKS_BLOCK_MS = {0.25: 1, 1: SMALL_M, 48: 64, None: 128}
_FOUR_BIT_BLOCK_MS = {0.25: 1, 2: SMALL_M, 8: 16, 20: 32, 48: 64, None: 128}
UNSORTED_UP = SmallMTile(16, 4, 128, staged=True, stages=4)
UNSORTED_DOWN = SmallMTile(16, 8, 128, stages=4, prefetch=2048)
EIGHT_BIT_SORTED, FOUR_BIT_SORTED = SmallMTile(32, 4, 128, stages=3), SmallMTile(32, 4, 128)
# For a K of up to _SHORT_K, where more stages would only keep other programs off a multiprocessor.
SHORT_FP8_SORTED, _SHORT_K = SmallMTile(32, 2, 128, stages=2), 512
_DEEP, _NARROW = WIDE[0]._replace(stages=5), PersistentTile(64, 128, 1, 1, 4, 128, 2, 0.0)
# By BLOCK_M: the tile of gate and up, then that of down.
BLOCKS_EXPERTS = {64: (_DEEP, _DEEP), 128: (WIDE[1], WIDE[1])}
# A wide tile has no registers left for both the result's rows and scales by channel.
FP8_EXPERTS = {64: (WIDE[0], _NARROW), 128: (WIDE[1], FP8_BEYOND[2])}
INT8_EXPERTS = {64: _NARROW, 128: FP8_BEYOND[2]}
FOUR_BIT_EXPERTS = {
    16: PersistentTile(16, 64, 1, 3, 6, 64, 2, 0.0),
    32: PersistentTile(32, 64, 1, 3, 8, 128, 1, 0.0),
    64: PersistentTile(64, 64, 1, 3, 6, 128, 1, 0.0),
    128: PersistentTile(128, 64, 1, 3, 4, 128, 1, 0.0),
}


def choose_block_m(shape: QuantisedShape, tokens: int, top_k: int, experts: int) -> int:
    """Choose how many of an expert's tokens share a tile. With 1, they are not sorted."""
    if tokens == 1:
        return 1
    block_ms = _EIGHT_BIT_BLOCK_MS if shape.format.bits == 8 else _FOUR_BIT_BLOCK_MS
    if shape.fp8_inputs and shape.block_scales:
        block_ms = _BLOCKS_BLOCK_MS
    mean = tokens * top_k / experts
    block_m = next(block_m for most, block_m in block_ms.items() if most is None or mean <= most)
    return block_m if block_m <= SMALL_M else max(block_m, shape.format.hopper_min_block_m)


def choose_tile(
    shape: QuantisedShape, gated: bool, block_m: int, top_k: int
) -> SmallMTile | PersistentTile:
    """Choose the tile of one of an expert's two matmuls."""
    eight_bits = shape.format.bits == 8
    if block_m > SMALL_M and shape.format.e4m3:
        return (BLOCKS_EXPERTS if shape.block_scales else FP8_EXPERTS)[block_m][not gated]
    if block_m > SMALL_M:
        return (INT8_EXPERTS if eight_bits else FOUR_BIT_EXPERTS)[block_m]
    if block_m > 1 and eight_bits and not shape.format.scales_accumulator:
        return EIGHT_BIT_SORTED._replace(block_n=16)  # or the scales of groups spill
    if block_m > 1 and shape.format.e4m3 and not gated and shape.k <= _SHORT_K:
        return SHORT_FP8_SORTED
    if block_m > 1:
        return EIGHT_BIT_SORTED if eight_bits else FOUR_BIT_SORTED
    if gated:
        return UNSORTED_UP._replace(staged=shape.k <= MAX_STAGED_K)
    return UNSORTED_DOWN._replace(warps=max(UNSORTED_DOWN.warps, next_power_of_2(top_k)))
