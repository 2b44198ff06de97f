"""The limits, tile policy and replaced kernels that the ops of this process use."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, ParamSpec, Protocol, TypeVar

import torch

from vllm_plugin.ops import interpreter
from vllm_plugin.ops.limits import INTERPRETER_LIMITS, DeviceLimits, read_gpu_limits
from vllm_plugin.ops.pdl import TRITON_HAS_PDL
from vllm_plugin.ops.policies import InvariantTiles, invariance_is_asked_for
from vllm_plugin.ops.tiles import InterpreterTiles, TilePolicy
from vllm_plugin.ops.tuning.policy import built_in_tiles

_P = ParamSpec("_P")
_R = TypeVar("_R")


class _OnDevice(Protocol):
    @property
    def device(self) -> torch.device: ...


@dataclass(frozen=True)
class Runtime:
    """What an op launches with: device limits, tile policy, replaced ops, batch invariance."""

    limits: DeviceLimits
    tiles: TilePolicy
    kernels: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    invariant: bool = field(default_factory=invariance_is_asked_for)

    def __post_init__(self) -> None:
        if self.invariant and not isinstance(self.tiles, InvariantTiles):
            object.__setattr__(self, "tiles", InvariantTiles(self.tiles))

    @functools.cached_property
    def launch_options(self) -> dict[str, bool]:
        """Return the PDL arguments for a kernel that calls `pdl_wait_and_trigger`."""
        if self.limits.dependent_launch:
            return {"USE_PDL": True, "launch_pdl": True}
        return {"USE_PDL": False}


_configured: Runtime | None = None
_portable: dict[str, Callable[..., Any]] = {}


def make_runtime(
    device: torch.device,
    limits: DeviceLimits | None = None,
    tiles: TilePolicy | None = None,
    kernels: Mapping[str, Callable[..., Any]] | None = None,
) -> Runtime:
    """Build a runtime, with the device's defaults for whatever is not given."""
    if unknown := sorted((kernels or {}).keys() - _portable.keys()):
        raise ValueError(f"kernels names {unknown}; the ops are {sorted(_portable)}")
    if limits is not None and limits.dependent_launch and not TRITON_HAS_PDL:
        raise ValueError(
            "limits has dependent_launch, which needs Triton's NVIDIA part. Set it to False"
        )
    if interpreter.is_on():
        interpreter.repair()  # vLLM may have switched it on after the ops were imported.
        limits = limits or replace(INTERPRETER_LIMITS, device_type=device.type)
        return Runtime(limits, tiles or InterpreterTiles(), kernels or {})
    limits = limits or read_gpu_limits(device)
    return Runtime(limits, tiles or built_in_tiles(limits), kernels or {})


def configure(runtime: Runtime | None) -> None:
    """Set this process's runtime. With None, each device gets its default one."""
    global _configured
    _configured = runtime


@contextlib.contextmanager
def using(runtime: Runtime) -> Iterator[None]:
    """Use `runtime` inside the block, and restore the previous one afterwards."""
    previous = _configured
    configure(runtime)
    try:
        yield
    finally:
        configure(previous)


def runtime_for(name: str, tensor: _OnDevice) -> Runtime:
    """Return the runtime for `tensor`'s device, or raise an error that calls it `name`."""
    device = tensor.device
    runtime = _configured
    if runtime is None and device.type == ("cpu" if interpreter.is_on() else "cuda"):
        runtime = _default_runtime(device)
    if runtime is None:
        raise ValueError(
            f"{name} is on {device}. The kernels take GPU tensors, or CPU tensors when "
            "TRITON_INTERPRET=1 is set. Any other device needs a target, or `runtime.configure`"
        )
    if runtime.limits.device_type != device.type:
        raise ValueError(
            f"{name} is on {device}, and the kernels are set up for limits whose device_type is "
            f"{runtime.limits.device_type!r}. Move the tensor, or correct the target's limits"
        )
    return runtime


@functools.cache
def _default_runtime(device: torch.device) -> Runtime:
    return make_runtime(device)


def replaceable_ops() -> Mapping[str, Callable[..., Any]]:
    """Return the ops that a target may replace: each one's name, and its portable version."""
    return MappingProxyType(_portable)


def replaceable(op: Callable[_P, _R]) -> Callable[_P, _R]:
    """Mark a public op that a target may replace. `op.__wrapped__` stays the portable one."""
    name = op.__name__
    _portable[name] = op

    @functools.wraps(op)
    def dispatch(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        chosen = op if _configured is None else _configured.kernels.get(name, op)
        return chosen(*args, **kwargs)

    return dispatch
