"""Sleep mode: the weights and the KV cache give their memory back, and keep their addresses.

So graphs need no new capture. vLLM's own back end does this with a compiled allocator.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import nn
from vllm.device_allocator.sleep_mode_backend import SleepModeBackend
from vllm.utils.math_utils import round_up

from vllm_plugin.log import logger
from vllm_plugin.worker.relocation import move, with_their_views
from vllm_plugin.worker.reservations import Reservation, reserve

_ALIGNMENT = 512  # torch's own
_BACKUP_CHUNK = 64 << 20  # torch rounds each pinned allocation up to a power of two.


class _Span(NamedTuple):
    start: int
    end: int


def _in_chunks(spans: Iterable[_Span]) -> list[_Span]:
    """Join spans that touch, and cut the result into chunks."""
    runs: list[_Span] = []
    for start, end in spans:
        runs.append(_Span(runs.pop().start if runs and runs[-1].end == start else start, end))
    return [
        _Span(first, min(first + _BACKUP_CHUNK, end))
        for start, end in runs
        for first in range(start, end, _BACKUP_CHUNK)
    ]


class _Region:
    """A reservation, and while it sleeps, the copies in host memory of what it must keep."""

    def __init__(self, memory: Reservation) -> None:
        self.memory, self.is_asleep = memory, False
        self._backup: list[tuple[torch.Tensor, torch.Tensor]] = []

    def sleep(self, kept: Iterable[_Span] = ()) -> None:
        if self.is_asleep:
            return
        data, backup = self.memory.data, []
        for start, end in _in_chunks(kept):
            copy = data.new_empty(end - start, device="cpu", pin_memory=not data.is_cpu)
            backup.append((data[start:end], copy.copy_(data[start:end], non_blocking=True)))
        torch.accelerator.synchronize()
        self.memory.release()
        self._backup, self.is_asleep = backup, True

    def wake(self) -> None:
        if not self.is_asleep:
            return
        self.memory.commit(len(self.memory.data))
        for place, copy in self._backup:
            place.copy_(copy, non_blocking=True)
        torch.accelerator.synchronize()
        self._backup, self.is_asleep = [], False


class SleepBackend(SleepModeBackend):
    def __init__(self) -> None:
        self._regions: dict[str, _Region] = {}  # by vLLM's tags
        self._weights: dict[int, _Span] = {}  # by address
        self._matrices: set[int] = set()
        self.discarded: set[int] = set()  # the addresses of the storages that the last sleep lost

    def adopt_weights(self, models: Sequence[nn.Module], device: torch.device) -> None:
        """Move the models' tensors to a reservation. No graph may hold their addresses yet."""
        tensors = [each for model in models for each in (*model.parameters(), *model.buffers())]
        tensors = [each for each in tensors if each.device.type == device.type and each.numel()]
        groups = with_their_views(tensors)
        sizes = [views[0].untyped_storage().nbytes() for views in groups]
        bounds = [0, *itertools.accumulate(round_up(size, _ALIGNMENT) for size in sizes)]
        memory = reserve(bounds[-1], device)
        for views, size, span in zip(groups, sizes, itertools.pairwise(bounds), strict=True):
            memory.commit(span[1])  # Bit by bit, so that the device never holds the model twice.
            move(views, memory.storage(span[0], size))
            self._weights[_address(views[0])] = _Span(*span)
        torch.accelerator.empty_cache()
        self._regions["weights"] = _Region(memory)
        # Vectors are small, and a checkpoint may lack one that the model does not use.
        self._matrices = {_address(each) for each in tensors if each.ndim > 1}
        if left := sum(each.nbytes for each in tensors if _address(each) not in self._weights):
            logger.warning("%.2f GiB of weights cannot be moved, and stay in sleep", left / 2**30)

    def allocate_cache(self, size: int, device: torch.device) -> torch.Tensor:
        """Return zeroed bytes for a KV cache that is not extensible. vLLM releases one that is."""
        memory = reserve(size, device)
        memory.commit(size)
        self._regions["kv_cache"] = _Region(memory)
        return torch.empty(0, dtype=torch.int8, device=device).set_(memory.storage(0, size))

    @property
    def are_weights_asleep(self) -> bool:
        return "weights" in self._regions and self._regions["weights"].is_asleep

    @property
    def released_bytes(self) -> int:
        return sum(len(each.memory.data) for each in self._regions.values() if each.is_asleep)

    def suspend(self, discardable: Collection[int] = ()) -> None:
        self.discard(("kv_cache",))
        if not self.are_weights_asleep:
            self.discarded = self._weights.keys() & self._matrices & set(discardable)
            kept = (span for at, span in self._weights.items() if at not in self.discarded)
            self._regions["weights"].sleep(kept)
        torch.accelerator.empty_cache()

    def discard(self, tags: tuple[str, ...]) -> None:
        if set(tags) - {"kv_cache"}:
            raise ValueError(f"Only kv_cache can be discarded, not {tags}. Sleep at level 2.")
        if "kv_cache" in tags and "kv_cache" in self._regions:
            self._regions["kv_cache"].sleep()

    def resume(self, tags: list[str] | None = None) -> None:
        for tag, region in self._regions.items():
            if tags is None or tag in tags:
                region.wake()


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
