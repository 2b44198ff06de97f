"""Tensors over memory that they do not own, in place of two of vLLM's compiled helpers."""

import numpy as np
import torch


def _view_at(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    storage = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), device, storage.nbytes()
    )
    view = torch.empty(0, dtype=tensor.dtype, device=device)
    return view.set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())


def weak_view(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor without keeping it allocated, so that CUDA graphs can share one pool."""
    return _view_at(tensor, tensor.device)


def device_view(pinned: torch.Tensor) -> torch.Tensor:
    """View pinned host memory as a GPU tensor, by unified virtual addressing (UVA)."""
    device = torch.device("cuda", torch.cuda.current_device())
    if not pinned.numel():
        return torch.empty_like(pinned, device=device)
    if not pinned.is_pinned():
        raise ValueError("only pinned host memory can be viewed from the GPU")
    view = _view_at(pinned, device)
    # The storage's Python object lives as long as any view of it.
    view.untyped_storage().owner = pinned  # type: ignore[attr-defined]
    return view


def shared_integers(
    shape: tuple[int, ...], device: torch.device
) -> tuple[np.ndarray, torch.Tensor]:
    """Allocate zeroed int32 host memory, and return the host's view of it and `device`'s."""
    on_gpu = device.type != "cpu"
    memory = torch.zeros(shape, dtype=torch.int32, device="cpu", pin_memory=on_gpu)
    return memory.numpy(), device_view(memory) if on_gpu else memory
