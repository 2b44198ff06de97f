"""Gluon's asynchronous copies from global to shared memory, under one name on every Triton."""

from types import ModuleType
from typing import Any

from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma


def _load_of(module: ModuleType) -> Any:
    """Finds the copy: Triton 3.6 has only its long name, and in 3.9 that one raises."""
    return getattr(module, "async_load", None) or module.async_copy_global_to_shared


async_load = _load_of(async_copy)
tma_load = _load_of(tma)
