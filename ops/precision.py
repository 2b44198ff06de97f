"""The precision of the references: float64 to check a kernel, and fp32 to stand in for one."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

import torch

_P = ParamSpec("_P")
_R = TypeVar("_R")

_dtype = ContextVar("dtype", default=torch.float64)


def wide_dtype() -> torch.dtype:
    """Return the dtype that a reference computes in."""
    return _dtype.get()


def widen(x: torch.Tensor) -> torch.Tensor:
    """Convert to the dtype that a reference computes in. The result may be `x` itself."""
    return x.to(_dtype.get())


def in_fp32(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make the references that `function` calls compute in fp32, which every device has."""

    @functools.wraps(function)
    def narrowed(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        token = _dtype.set(torch.float32)
        try:
            return function(*args, **kwargs)
        finally:
            _dtype.reset(token)

    return narrowed
