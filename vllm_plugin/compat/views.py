"""Tensors over memory that they do not own, in place of two of vLLM's compiled helpers."""

from typing import NamedTuple

import numpy as np
import torch

from vllm_plugin.targets.accelerator import accelerator_of


def _view_at(tensor: torch.Tensor, device: torch.device, address: int) -> torch.Tensor:
    size = tensor.untyped_storage().nbytes()
    borrowed = torch._C._construct_storage_from_data_pointer(address, device, size)
    view = torch.empty(0, dtype=tensor.dtype, device=device)
    return view.set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())


def weak_view(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor without keeping it allocated, so that CUDA graphs can share one pool."""
    return _view_at(tensor, tensor.device, tensor.untyped_storage().data_ptr())


def device_view(pinned: torch.Tensor, device: torch.device) -> torch.Tensor:
    """View pinned host memory as a tensor of the current device, by unified addressing (UVA)."""
    accelerator = accelerator_of(device)
    device = torch.device(device.type, accelerator.current_device_index())
    if not pinned.numel():
        return torch.empty_like(pinned, device=device)
    if not pinned.is_pinned():
        raise ValueError("only pinned host memory can be viewed from the device")
    view = _view_at(pinned, device, accelerator.device_address(pinned.untyped_storage().data_ptr()))
    # The storage's Python object lives as long as any view of it.
    view.untyped_storage().owner = pinned  # type: ignore[attr-defined]
    return view


def is_staged(device: torch.device) -> bool:
    """Tell whether what the host shares with this device has to be copied."""
    return device.type != "cpu" and not accelerator_of(device).has_pinned_views


class SharedIntegers(NamedTuple):
    """One array, as the host and the device see it. Where that is staged, each has a copy."""

    on_host: np.ndarray
    on_device: torch.Tensor

    def fetch(self, row: int) -> None:
        """Show a row to the host, once the work that has been launched and any copy have ended."""


class _StagedIntegers(SharedIntegers):
    def fetch(self, row: int) -> None:
        torch.from_numpy(self.on_host[row]).copy_(self.on_device[row], non_blocking=True)


def shared_integers(shape: tuple[int, ...], device: torch.device) -> SharedIntegers:
    """Allocate zeroed int32 memory that the host and `device` share."""
    is_viewed = accelerator_of(device).has_pinned_views
    memory = torch.zeros(shape, dtype=torch.int32, device="cpu", pin_memory=is_viewed)
    on_device = device_view(memory, device) if is_viewed else memory.to(device)
    return (_StagedIntegers if is_staged(device) else SharedIntegers)(memory.numpy(), on_device)
