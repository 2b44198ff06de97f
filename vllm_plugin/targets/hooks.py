"""The hooks that a target may implement."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    import torch

    from vllm_plugin.ops.limits import DeviceLimits
    from vllm_plugin.ops.tiles import TilePolicy
    from vllm_plugin.targets.accelerator import Accelerator

PROJECT = "vllm_plugin"
ENTRY_POINT_GROUP = "vllm_plugin.targets"

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@dataclass(frozen=True)
class Device:
    name: str
    memory: int  # bytes
    capability: tuple[int, int] | None = None
    uuid: str = ""


@dataclass(frozen=True)
class Hardware:
    """What a target found on this machine."""

    device_type: str  # torch's: "cuda" for any GPU that it drives through torch.cuda
    devices: tuple[Device, ...]  # all of the machine's, in the driver's order
    environment: Mapping[str, str] = field(default_factory=dict)  # set before Triton is imported
    warning: str | None = None  # logged at start-up


@hookspec(firstresult=True)
def target_base() -> str | None:
    """Name the target, or "auto", that answers the hooks which this one leaves open."""


@hookspec(firstresult=True)
def target_detect(requested: bool) -> Hardware | None:
    """Find the devices without initialising them: vLLM forks after this.

    `requested` says that the user named this target. Return None if the family is absent, or if the
    target is opt-in and was not requested. Raise UnsupportedError if it is there but unusable.
    """


@hookspec(firstresult=True)
def target_accelerator() -> "Accelerator | None":
    """Load the device's extension of torch, and say how torch drives it. vLLM forks after this."""


@hookspec(firstresult=True)
def target_limits(device: "torch.device") -> "DeviceLimits | None":
    """Return the limits of the device that this worker has initialised."""


@hookspec(firstresult=True)
def target_tiles(limits: "DeviceLimits") -> "TilePolicy | None":
    """Return the tile policy for a device of these limits."""


@hookspec
def target_kernels() -> Mapping[str, Callable[..., Any]] | None:
    """Return replacements by name. Each takes the arguments of what it replaces.

    A name is that of an op of `vllm_plugin.ops`, or the dotted path of a Triton kernel of vLLM's.
    """


@hookspec(firstresult=True)
def target_torch_ops() -> Iterable[str] | None:
    """Name the ops that run on their torch references: "all", an op, or "-" and an op to except."""
