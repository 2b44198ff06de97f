"""The built-in tiles of LoRA's kernels. They come from reasoning, and no GPU has timed them."""

from dataclasses import dataclass

import torch

from vllm_plugin.ops.shapes import M_BUCKETS


@dataclass(frozen=True)
class LoraTile:
    """The tiles and launch options of the shrink, and of an expand that is a kernel of its own."""

    rows: int  # BLOCK_M of both
    columns: int  # the expand's BLOCK_N
    depth: int  # the shrink's BLOCK_K
    splits: int  # of K among the shrink's programs, which would otherwise be too few
    warps: int = 4
    stages: int = 1


def lora_tile(tokens: int, dtype: torch.dtype) -> LoraTile:
    """Choose one of two tiles: for decode, and for larger batches."""
    is_small = tokens <= M_BUCKETS[-1]
    if dtype.itemsize == 4:
        return LoraTile(16, 64, 32, splits=8 if is_small else 4)
    if is_small:
        return LoraTile(16, 64, 256, splits=8, stages=2)
    return LoraTile(32, 128, 128, splits=4, stages=3)
