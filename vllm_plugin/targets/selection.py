"""Choosing the target that VLLM_TRITON_TARGET asks for."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Any

import pluggy

from vllm_plugin.errors import USE_STOCK, UnsupportedError
from vllm_plugin.targets import hooks
from vllm_plugin.targets.hooks import Hardware
from vllm_plugin.variables import TARGET_VARIABLE, requested_target

if TYPE_CHECKING:
    import torch

    from vllm_plugin.ops.runtime import Runtime

# `auto` asks vendors' targets first, and these after them in this order.
_LAST = ("cuda", "interpreter")


@dataclass(frozen=True)
class Target:
    name: str
    hardware: Hardware
    plugins: tuple[object, ...]  # its bases first

    def card(self, device: "torch.device") -> str:
        """Return the name of a device that is in use."""
        import torch

        is_gpu = device.type == "cuda"
        return torch.cuda.get_device_name(device) if is_gpu else self.hardware.devices[0].name

    def configure_kernels(self, device: "torch.device", *, tuned: bool = True) -> "Runtime":
        """Make `vllm_plugin.ops` use this target's limits, tiles and kernels.

        If `tuned`, what `vllm-plugin tune` found on this card overrides the target's tiles.
        """
        from vllm_plugin.log import logger
        from vllm_plugin.ops import runtime
        from vllm_plugin.ops.tuning.policy import TunedTiles
        from vllm_plugin.targets.tables import read_table, table_path

        with _attribute_errors_to(self.name):
            hook = _hook_relay(*self.plugins)
            limits = runtime.make_runtime(device, hook.target_limits(device=device)).limits
            kernels: dict[str, Callable[..., Any]] = {}
            for replacements in reversed(hook.target_kernels()):
                kernels.update(replacements)
            tiles = hook.target_tiles(limits=limits)
            chosen = runtime.make_runtime(device, limits, tiles, kernels)
        path = table_path(self.name, self.card(device))
        if tuned and (table := read_table(path, limits)):
            logger.info("Using the tuned tiles in %s", path)
            chosen = replace(chosen, tiles=TunedTiles(chosen.tiles, table))
        runtime.configure(chosen)
        return chosen


@contextlib.contextmanager
def _attribute_errors_to(name: str) -> Iterator[None]:
    """Turn any exception into an UnsupportedError that names the target."""
    try:
        yield
    except UnsupportedError:
        raise
    except Exception as error:
        raise UnsupportedError(
            f"The target {name!r} failed: {error!r}. Repair or remove its package, name another "
            f"target in {TARGET_VARIABLE}, or {USE_STOCK}."
        ) from error


def _hook_relay(*plugins: object) -> pluggy.HookRelay:
    """Register `plugins` with pluggy, and return hooks that call the last of them first."""
    manager = pluggy.PluginManager(hooks.PROJECT)
    manager.add_hookspecs(hooks)
    for plugin in plugins:
        manager.register(plugin)
    manager.check_pending()
    return manager.hook


def installed_targets() -> dict[str, EntryPoint]:
    """Return the installed targets' entry points, in the order in which `auto` tries them."""
    found = {point.name: point for point in entry_points(group=hooks.ENTRY_POINT_GROUP)}
    order = sorted(found, key=lambda name: (_LAST.index(name) if name in _LAST else -1, name))
    return {name: found[name] for name in order}


def _detect(name: str, requested: bool, dependants: tuple[str, ...]) -> Target | None:
    with _attribute_errors_to(name):
        plugin = installed_targets()[name].load()
        hook = _hook_relay(plugin)
        hardware, base_name = hook.target_detect(requested=requested), hook.target_base()
        if not isinstance(hardware, Hardware | None):
            raise TypeError(f"target_detect returned {hardware!r}, not a Hardware")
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


@functools.cache
def active_target() -> Target | None:
    """Select this process's target once, apply its environment and guard its kernel cache."""
    target = select_target(requested_target())
    if target is not None:
        os.environ.update(target.hardware.environment)
        # This imports Triton. vLLM may load Triton's driver from the cache before a worker exists.
        from vllm_plugin.targets.kernel_cache import guard_kernel_cache

        guard_kernel_cache()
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

    device = torch.empty(0, device=target.hardware.device_type).device
    target.configure_kernels(device, tuned=tuned)
    return target, device
