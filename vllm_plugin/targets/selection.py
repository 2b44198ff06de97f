"""Choosing the target that VLLM_TRITON_TARGET asks for."""

import functools
import os
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from vllm_plugin.errors import UnsupportedError
from vllm_plugin.targets import hooks
from vllm_plugin.targets.hooks import Device, Hardware
from vllm_plugin.targets.target import Target, attribute_errors_to, hook_relay
from vllm_plugin.variables import TARGET_VARIABLE, requested_target

if TYPE_CHECKING:
    import torch

# `auto` asks vendors' targets first, and these after them in this order.
_LAST = ("cuda", "interpreter")


def installed_targets() -> dict[str, EntryPoint]:
    """Return the installed targets' entry points, in the order in which `auto` tries them."""
    found = {point.name: point for point in entry_points(group=hooks.ENTRY_POINT_GROUP)}
    order = sorted(found, key=lambda name: (_LAST.index(name) if name in _LAST else -1, name))
    return {name: found[name] for name in order}


def _check_hardware(hardware: object) -> None:
    if not isinstance(hardware, Hardware):
        raise TypeError(f"target_detect returned {hardware!r}, not a Hardware")
    if not hardware.devices or not all(isinstance(each, Device) for each in hardware.devices):
        raise TypeError(f"target_detect gave the devices {hardware.devices!r}, not a Device a card")
    for name, value in hardware.environment.items():
        if not isinstance(value, str):
            raise TypeError(f"target_detect gave {name} the value {value!r}, not a string")


def _detect(name: str, requested: bool, dependants: tuple[str, ...]) -> Target | None:
    with attribute_errors_to(name):
        plugin = installed_targets()[name].load()
        hook = hook_relay(plugin)
        hardware, base_name = hook.target_detect(requested=requested), hook.target_base()
        if hardware is not None:
            _check_hardware(hardware)
    detects = bool(hook.target_detect.get_hookimpls())
    if hardware is None and (detects or not requested):
        return None
    base = select_target(base_name, (*dependants, name)) if base_name else None
    if base is None:
        return None if hardware is None else Target(name, hardware, (plugin,))
    return Target(name, hardware or base.hardware, (*base.plugins, plugin))


def select_target(request: str, dependants: tuple[str, ...] = ()) -> Target | None:
    """Detect the requested target. None means that `auto` leaves the machine to another platform.

    `dependants` are the targets that want this one as their base.
    """
    names = [name for name in installed_targets() if name not in dependants]
    if not set(_LAST) <= {*names, *dependants}:
        raise RuntimeError(f"the entry points in {hooks.ENTRY_POINT_GROUP} are missing")
    if request == "auto":
        return next(filter(None, (_detect(name, False, dependants) for name in names)), None)
    if request not in names:
        source = f"The base of the target {dependants[-1]!r}" if dependants else TARGET_VARIABLE
        raise UnsupportedError(
            f"{source} is {request!r}, which names no installed target. "
            f"Use one of: {', '.join(['auto', *names, 'off'])}."
        )
    target = _detect(request, True, dependants)
    if target is None:
        raise UnsupportedError(
            f"The target {request!r} found none of its devices on this machine. "
            f"Unset {TARGET_VARIABLE}, or set it to interpreter to run on the CPU."
        )
    return target


def vendors_target(request: str) -> Target | None:
    """Return the target of another package's that `request` finds on this machine, if any."""
    for name, point in installed_targets().items():
        is_asked = request in (name, "auto") and not point.module.startswith("vllm_plugin.")
        if is_asked and (target := _detect(name, request == name, ())):
            return target
    return None


@functools.cache
def active_target() -> Target | None:
    """Select this process's target once, apply its environment and guard its kernel cache."""
    target = select_target(requested_target())
    if target is not None:
        os.environ.update(target.hardware.environment)
        # This imports Triton. vLLM may load Triton's driver from the cache before a worker exists.
        from vllm_plugin.targets.kernel_cache import guard_kernel_cache

        guard_kernel_cache()
        target.load_accelerator()
    return target


def require_target() -> Target:
    """Return the active target or raise, for commands that run kernels outside vLLM."""
    if requested_target() == "off":
        raise UnsupportedError(f"The plugin is switched off. Unset {TARGET_VARIABLE}.")
    target = active_target()
    if target is None:
        raise UnsupportedError(
            "No target claims this machine, so vLLM uses another platform. "
            f"Set {TARGET_VARIABLE} to one of: {', '.join(installed_targets())}."
        )
    return target


def start_kernels(*, tuned: bool = True) -> tuple[Target, "torch.device"]:
    """Make the ops ready to run on the active target's first device."""
    target = require_target()
    import torch

    from vllm_plugin.targets.accelerator import BUILT_IN

    if target.hardware.device_type not in BUILT_IN:  # The ops call torch by name too.
        from vllm_plugin.compat.devices import device_patches
        from vllm_plugin.compat.patches import apply_patches

        apply_patches(device_patches(target.accelerator))
    device = torch.empty(0, device=target.hardware.device_type).device
    target.configure_kernels(device, tuned=tuned)
    return target, device
