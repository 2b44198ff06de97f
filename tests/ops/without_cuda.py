"""Importing this makes Triton and torch look like a vendor's, which have nothing of NVIDIA's."""

import importlib.metadata
import pkgutil
import sys

import torch

HIDDEN = "triton.backends.nvidia", "triton.language.extra.cuda"
assert "triton" not in sys.modules
sys.modules.update(dict.fromkeys(HIDDEN))

_select, _iter_modules = importlib.metadata.EntryPoints.select, pkgutil.iter_modules
importlib.metadata.EntryPoints.select = lambda self, **query: importlib.metadata.EntryPoints(
    point for point in _select(self, **query) if point.value not in HIDDEN
)
pkgutil.iter_modules = lambda *args, **kwargs: (
    module for module in _iter_modules(*args, **kwargs) if module.name not in HIDDEN
)

import triton  # noqa: E402

triton.runtime.jit.mangle_type(1)  # Triton's C++ imports Gluon's tensor descriptors on first use.
sys.modules.update(dict.fromkeys(name for name in sys.modules if ".gluon" in name))


def _refuse(*args, **kwargs):
    raise AssertionError("torch.cuda was called")


for _name in "is_available", "device", "Event", "Stream", "CUDAGraph", "get_device_properties":
    setattr(torch.cuda, _name, _refuse)
