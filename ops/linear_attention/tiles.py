"""The built-in tiles of the gated delta net."""

from dataclasses import dataclass

import torch

from vllm_plugin.ops.limits import DeviceLimits
from vllm_plugin.ops.linear_attention.layer import DeltaNetShape
from vllm_plugin.ops.shapes import next_power_of_2


@dataclass(frozen=True)
class DeltaNetTile:
    """The launch options of the recurrent kernel, and of the three kernels for prompts."""

    chunk: int  # tokens, a power of two from 16; with 0, prompts take the recurrent kernel too
    recurrent_warps: int
    recurrent_programs: int  # for each multiprocessor
    scan_warps: int
    scan_stages: int


def delta_net_tile(shape: DeltaNetShape, dtype: torch.dtype, limits: DeviceLimits) -> DeltaNetTile:
    """Give each thread 64 elements of a state. Exact fp32 has no use for tensor cores."""
    if limits.arch == "interpreter":
        return DeltaNetTile(64, 1, 1, 1, 1)
    keys, values = next_power_of_2(shape.key_size), next_power_of_2(shape.value_size)
    warps = min(max(keys * values // 2048, 1), 16)
    if dtype == torch.float32 or max(keys, values) > 128:
        return DeltaNetTile(0, warps, 4, warps, 1)
    is_roomy = limits.shared_memory > 200_000
    return DeltaNetTile(
        64 if is_roomy else 32, warps, 4, max(values // 16, 4), 2 if is_roomy else 1
    )
