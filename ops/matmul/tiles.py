"""The built-in tiles of the matmul for unquantised weights."""

from dataclasses import dataclass, replace

from vllm_plugin.ops.limits import DeviceLimits
from vllm_plugin.ops.shapes import ProductShape, ceil_div, next_power_of_2


@dataclass(frozen=True)
class ProductTile:
    """The tile and launch options of a matmul on a plain weight."""

    rows: int  # BLOCK_M; 1 picks the GEMV kernel, without tensor cores
    columns: int  # BLOCK_N, in rows of the weight
    depth: int  # BLOCK_K
    warps: int
    stages: int = 1
    lanes: int = 1  # slices of BLOCK_K, which warps take side by side
    prefetch: int = (
        0  # elements along K that are prefetched to L2 while the previous kernel still runs
    )
    fused_norm: bool = True  # otherwise the norm is a kernel of its own
    descriptors: bool = False  # On Hopper, the batch-invariant matmul loads by TMA.
    splits: int = 1  # of K, among programs, for a matmul that has neither a norm nor a gate


# For batch invariance, smallest first: plain matmuls, then gated ones. Tuned on an H200 with the
# weights of Qwen3-8B.
_INVARIANT = (
    ProductTile(16, 32, 256, warps=2, stages=4),
    ProductTile(64, 64, 128, warps=4, stages=6),
    ProductTile(128, 64, 128, warps=4, stages=4, descriptors=True),
    ProductTile(128, 128, 64, warps=8, stages=4),
    ProductTile(256, 128, 64, warps=8, stages=4, descriptors=True),
)
_INVARIANT_GATED = (
    ProductTile(16, 32, 128, warps=2, stages=4),
    ProductTile(64, 64, 64, warps=4, stages=3),
    ProductTile(128, 128, 64, warps=8, stages=4, descriptors=True),
)


def invariant_tile(shape: ProductShape, m: int, limits: DeviceLimits) -> ProductTile:
    """Choose the smallest tile whose programs all run at once, or the largest that M fills."""
    if shape.dtype.itemsize == 4:
        return ProductTile(32, 32, 32, warps=4)
    m = 16 if m <= 16 else max(64, next_power_of_2(m))
    tiles = _INVARIANT_GATED if shape.gated else _INVARIANT
    for tile in (each for each in tiles if each.rows <= m):
        n_tiles = ceil_div(shape.columns // (1 + shape.gated), tile.columns)
        if n_tiles * (m // tile.rows) <= limits.multiprocessors:
            break
    stage_bytes = ((1 + shape.gated) * tile.columns + tile.rows) * tile.depth * 2
    return replace(
        tile, stages=max(1, min(tile.stages, (limits.shared_memory - 1024) // stage_bytes))
    )
