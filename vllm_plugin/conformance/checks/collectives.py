"""Checks of the collective ops, on one device, with a stand-in for the other rank."""

import torch

from vllm_plugin import ops
from vllm_plugin.conformance.bench import Bench
from vllm_plugin.conformance.check import Check


class _MirroredRanks:
    """Two ranks, of which the other's part is this one's with its columns reversed."""

    device_group = None

    def all_reduce(self, part: torch.Tensor) -> torch.Tensor:
        return part + part.flip(1)


def _all_reduce_add_norm(bench: Bench) -> None:
    """The values add up exactly in every dtype, so a replacement may round between its steps."""
    for shape in (7, 576), (2100, 64):
        stream, part = ((torch.randint(-32, 33, shape) / 16).to(bench.dtype) for _ in range(2))
        given, weight = (stream, part, _MirroredRanks()), bench.randn(shape[1])
        bench.compare(ops.all_reduce_add_norm, *given)
        bench.compare(ops.all_reduce_add_norm, *given, norm_weight=weight, eps=2.0, norm_offset=1.0)


CHECKS = [Check("all_reduce_add_norm", _all_reduce_add_norm)]
