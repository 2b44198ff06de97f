"""Gluon's copies to shared memory, and its views of that, under one name on every Triton."""

from types import ModuleType
from typing import Any

from triton.experimental.gluon.language import shared_memory_descriptor as _shared
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma


def _find_async_load(module: ModuleType) -> Any:
    """Return a module's async load: Triton 3.6 has only the long name, which raises in 3.9."""
    return getattr(module, "async_load", None) or module.async_copy_global_to_shared


async_load = _find_async_load(async_copy)
tma_load = _find_async_load(tma)
reinterpret = getattr(_shared, "reinterpret", None) or _shared._reinterpret  # before Triton 3.9
