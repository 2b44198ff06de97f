"""Choices that ranks must make alike, settled over their CPU groups.

NCCL demands that all ranks of a collective replay the graphs of one capture, or all replay none.
A layer's collectives join its tensor-parallel ranks, and for experts the data-parallel replicas
too. A dense model's replicas are engines of their own, each with a data-parallel group of one.
"""

from typing import TypeVar

import torch
import torch.distributed as dist
from vllm.distributed import GroupCoordinator, get_dp_group, get_tp_group

_T = TypeVar("_T")


def _most(group: GroupCoordinator, values: tuple[int, ...]) -> list[int]:
    most = torch.tensor(values, dtype=torch.int64, device="cpu")
    if group.world_size > 1:
        dist.all_reduce(most, dist.ReduceOp.MAX, group.cpu_group)
    return most.tolist()


def most_of_any_replica(*values: int) -> list[int]:
    """Return the maximum of each value over the data-parallel replicas."""
    return _most(get_dp_group(), values)


def most_of_any_rank(*values: int) -> list[int]:
    """Return the maximum of each value over the ranks that run the same layers."""
    return most_of_any_replica(*_most(get_tp_group(), values))


def from_every_rank(items: list[_T]) -> list[_T]:
    """Join the lists of the ranks that run the same layers, in one order on all of them."""
    for group in get_tp_group(), get_dp_group():
        if group.world_size > 1:
            lists = [items] * group.world_size
            dist.all_gather_object(lists, items, group=group.cpu_group)
            items = [item for each in lists for item in each]
    return items
