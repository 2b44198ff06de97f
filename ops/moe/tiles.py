"""The built-in tiles of the experts' matmuls."""

import functools
from dataclasses import dataclass, replace

from vllm_plugin.ops.limits import DeviceLimits
from vllm_plugin.ops.shapes import ExpertsShape


@dataclass(frozen=True)
class ExpertTile:
    """The tile and launch options of one of an expert's two matmuls."""

    rows: int  # BLOCK_M, in tokens of one expert; 1 picks the GEMV kernels
    columns: int  # BLOCK_N
    depth: int  # BLOCK_K
    warps: int
    stages: int = 1


# By the most tokens that an expert gets on average: the tile of gate and up, then that of down.
# Tuned on an H200 with the experts of DeepSeek-V2-Lite and Qwen3-30B-A3B.
_GEMV = ExpertTile(1, 1, 1024, warps=2), ExpertTile(1, 2, 128, warps=2)
# For a hidden size that leaves the last of those K steps part empty. Tuned with Gemma 4 26B's.
_RAGGED_GEMV = ExpertTile(1, 1, 256, warps=1), ExpertTile(1, 1, 256, warps=4)
_EXPERTS = {
    8: (ExpertTile(16, 64, 128, 4, 3), ExpertTile(16, 64, 128, 4, 3)),
    16: (ExpertTile(32, 64, 64, 4, 4), ExpertTile(32, 64, 128, 4, 3)),
    64: (ExpertTile(64, 64, 64, 4, 3), ExpertTile(64, 128, 64, 8, 4)),
    None: (ExpertTile(128, 128, 64, 8, 4), ExpertTile(128, 128, 64, 4, 3)),
}


def expert_tiles(
    shape: ExpertsShape, tokens: int, limits: DeviceLimits
) -> tuple[ExpertTile, ExpertTile]:
    """Choose the tiles of the gated matmul and of the down projection."""
    tokens_per_expert = tokens * shape.top_k / shape.experts
    if tokens == 1 or (tokens == 2 and tokens_per_expert <= 0.25):  # few tokens share an expert
        return _RAGGED_GEMV if shape.hidden % _GEMV[0].depth else _GEMV
    up, down = next(
        tiles for most, tiles in _EXPERTS.items() if most is None or tokens_per_expert <= most
    )
    return _fit_expert_tile(up, 2, shape, limits), _fit_expert_tile(down, 1, shape, limits)


@functools.cache
def _fit_expert_tile(
    tile: ExpertTile, weights: int, shape: ExpertsShape, limits: DeviceLimits
) -> ExpertTile:
    if shape.dtype.itemsize == 4:
        return replace(tile, rows=min(tile.rows, 32), columns=32, depth=32, warps=4, stages=1)
    stage_bytes = (weights * tile.columns + tile.rows) * tile.depth * shape.dtype.itemsize
    return replace(
        tile, stages=max(1, min(tile.stages, (limits.shared_memory - 1024) // stage_bytes))
    )
