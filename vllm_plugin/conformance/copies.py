"""Copies of an op's arguments, on another device or in float64, that keep their views."""

from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch

from vllm_plugin.ops.fp8 import as_stored
from vllm_plugin.ops.shapes import FLOAT_DTYPES


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Rebuild dicts, lists, tuples and dataclasses, with `change` applied to all else in them."""
    if isinstance(value, dict):
        return {name: map_leaves(change, each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map_leaves(change, each) for each in value)
    if is_dataclass(value) and not isinstance(value, type):
        members = {field.name: getattr(value, field.name) for field in fields(value)}
        return replace(value, **map_leaves(change, members))
    return change(value)


def tensors_in(value: Any) -> list[torch.Tensor]:
    leaves: list[Any] = []

    def note(leaf: Any) -> Any:
        leaves.append(leaf)
        return leaf

    map_leaves(note, value)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def moved(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """Copy to a device. FP8 goes as bytes, since torch may have no kernel for it there."""
    return as_stored(tensor).to(device, copy=True).view(tensor.dtype)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.float64 if tensor.dtype in FLOAT_DTYPES else tensor.dtype, copy=True)


def _key(tensor: torch.Tensor) -> tuple[int, torch.dtype]:
    return tensor.untyped_storage().data_ptr(), tensor.dtype


class Memory:
    """The whole storages behind some CPU tensors, or copies of those, each as a flat tensor."""

    def __init__(self, storages: dict[tuple[int, torch.dtype], torch.Tensor]) -> None:
        self._storages = storages

    @classmethod
    def behind(cls, value: Any) -> "Memory":
        tensors = tensors_in(value)
        return cls({_key(each): each.new_empty(0).set_(each.untyped_storage()) for each in tensors})

    def to(self, device: torch.device | str) -> "Memory":
        return Memory({key: moved(flat, device) for key, flat in self._storages.items()})

    def in_float64(self) -> "Memory":
        return Memory({key: _widened(flat) for key, flat in self._storages.items()})

    def storages_of(self, value: Any) -> Iterator[torch.Tensor]:
        """Yield this memory's version of the storage of each of the original's tensors."""
        return (self._storages[_key(tensor)] for tensor in tensors_in(value))

    def view_as(self, value: Any) -> Any:
        """Rebuild the original `value`, or a part of it, with its tensors in this memory."""

        def view(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            flat = self._storages[_key(leaf)]
            return flat.as_strided(leaf.shape, leaf.stride(), leaf.storage_offset())

        return map_leaves(view, value)
