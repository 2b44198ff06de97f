"""The built-in tiles of the gated delta net."""

from dataclasses import dataclass

import torch

from vllm_plugin.ops.limits import DeviceLimits
from vllm_plugin.ops.linear_attention.layer import DeltaNetShape


@dataclass(frozen=True)
class DeltaNetTile:
    """The launch options of the kernels for short requests, and of those for prompts."""

    chunk: int  # tokens, a power of two from 16; with 0, prompts count as short requests
    update_values: int  # rows of a head's state in one program, a power of two
    update_programs: int  # for each multiprocessor, at most
    scan_values: int  # as `update_values`, from 16
    scan_warps: int
    scan_stages: int


def delta_net_tile(shape: DeltaNetShape, dtype: torch.dtype, limits: DeviceLimits) -> DeltaNetTile:
    """Choose the tile. Exact fp32 has no use for tensor cores."""
    if limits.arch == "interpreter":
        return DeltaNetTile(64, shape.block, 1, shape.block, 1, 1)
    update = 8, 128  # Tuned on an H200 with Qwen3.5's heads.
    values = min(shape.block, 64)  # Hopper's tensor cores take as many from each four warps.
    if dtype == torch.float32 or shape.block > 128:
        return DeltaNetTile(0, *update, values, 4, 1)
    if limits.arch != "sm_90":
        return DeltaNetTile(32, *update, values, 4, 1)
    return DeltaNetTile(64, *update, values, 4, 2)
