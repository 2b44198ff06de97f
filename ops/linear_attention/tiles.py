"""The built-in tiles of the gated delta net."""

from dataclasses import dataclass

import torch

from vllm_plugin.ops.limits import DeviceLimits
from vllm_plugin.ops.linear_attention.layer import DeltaNetShape


@dataclass(frozen=True)
class DeltaNetTile:
    """The launch options of the recurrent kernel, and of the four kernels for prompts."""

    chunk: int  # tokens, a power of two from 16; with 0, prompts take the recurrent kernel too
    recurrent_warps: int
    recurrent_programs: int  # for each multiprocessor
    scan_values: int  # rows of a head's state in one program, a power of two from 16
    scan_warps: int
    scan_stages: int
    max_registers: int | None = None  # of the recurrent kernel


def delta_net_tile(shape: DeltaNetShape, dtype: torch.dtype, limits: DeviceLimits) -> DeltaNetTile:
    """Give each thread 64 elements of a state. Exact fp32 has no use for tensor cores."""
    if limits.arch == "interpreter":
        return DeltaNetTile(64, 1, 1, shape.block, 1, 1)
    warps = min(max(shape.block**2 // 2048, 1), 16)
    values = min(shape.block, 64)  # Hopper's tensor cores take as many from each four warps.
    if dtype == torch.float32 or shape.block > 128:
        return DeltaNetTile(0, warps, 4, values, 4, 1)
    if limits.arch != "sm_90":
        return DeltaNetTile(32, warps, 4, values, 4, 1)
    # With two programs on a multiprocessor, one computes while the other's state arrives.
    return DeltaNetTile(64, warps, 2, values, 4, 2, max_registers=128)
