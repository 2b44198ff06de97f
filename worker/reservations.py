"""Ranges of addresses whose memory can be given back and had again."""

import mmap
from abc import ABC, abstractmethod

import torch
from vllm.utils.extensible_tensor import ExtensibleTensor


class Reservation(ABC):
    """It starts without memory. `data` spans all of it, and never moves."""

    data: torch.Tensor  # uint8

    @abstractmethod
    def commit(self, size: int) -> None:
        """Give the first `size` bytes memory. Those that had none are zero."""

    @abstractmethod
    def release(self) -> None:
        """Give all its memory back."""

    def storage(self, start: int, size: int) -> torch.UntypedStorage:
        """Return a part as a storage of its own, which keeps the reservation alive."""
        part = self.data.untyped_storage()[start : start + size]
        part.owner = self
        return part


class _OnHost(Reservation):
    def __init__(self, size: int) -> None:
        self._pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self.data = torch.frombuffer(self._pages, dtype=torch.uint8)

    def commit(self, size: int) -> None:
        """The kernel supplies a page of zeros when it is first touched."""

    def release(self) -> None:
        self._pages.madvise(mmap.MADV_DONTNEED)


class _OnGpu(Reservation):
    """On the driver's virtual-memory calls, as vLLM's extensible KV cache is."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._pages = ExtensibleTensor(size, device)
        self.data = self._pages.full_view()

    def commit(self, size: int) -> None:
        self._pages.resize_per_segment_(size, zero_new=True)

    def release(self) -> None:
        self._pages.release_physical()


def reserve(size: int, device: torch.device) -> Reservation:
    # Sleep and wake write to it, whether or not they run in inference mode.
    with torch.inference_mode(False):
        return _OnHost(size) if device.type == "cpu" else _OnGpu(size, device)
