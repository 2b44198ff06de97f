"""The built-in tiles of LoRA's kernels. Those for decode were timed on an H200 with Qwen3-8B."""

from dataclasses import dataclass

import torch

from vllm_plugin.ops.limits import DeviceLimits
from vllm_plugin.ops.matmul.tiles import ProductTile
from vllm_plugin.ops.shapes import M_BUCKETS

_WIDE_GATED = ProductTile(8, 64, 128, warps=4, stages=4)
_WIDE_GATED_RESIDENT = 3  # programs that a multiprocessor holds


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
        return LoraTile(16, 64, 256, splits=4, stages=4)
    return LoraTile(32, 128, 128, splits=4, stages=3)


def gated_tile(tile: ProductTile, weight: torch.Tensor, limits: DeviceLimits) -> ProductTile:
    """Widen a gated matmul's tile for adapters, since each program waits for its own expand."""
    is_narrow = tile.rows == _WIDE_GATED.rows and tile.columns < _WIDE_GATED.columns
    programs = len(weight) / _WIDE_GATED.columns / limits.multiprocessors
    is_one_wave = 1 <= programs <= _WIDE_GATED_RESIDENT
    was_timed = limits.arch == "sm_90" and weight.element_size() == 2
    return _WIDE_GATED if is_narrow and is_one_wave and was_timed else tile
