"""A target that has found its devices, and what its hooks answer."""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import pluggy

from vllm_plugin.errors import USE_STOCK, UnsupportedError
from vllm_plugin.targets import hooks
from vllm_plugin.targets.hooks import Hardware
from vllm_plugin.targets.torch_ops import choose_torch_ops, describe_torch_ops
from vllm_plugin.variables import TARGET_VARIABLE

if TYPE_CHECKING:
    import torch

    from vllm_plugin.ops.limits import DeviceLimits
    from vllm_plugin.ops.runtime import Runtime
    from vllm_plugin.targets.accelerator import Accelerator

_Kernels = dict[str, Callable[..., Any]]


@dataclass(frozen=True)
class Target:
    name: str
    hardware: Hardware
    plugins: tuple[object, ...]  # its bases first

    def _ask(self, hook: str, **arguments: Any) -> Any:
        with attribute_errors_to(self.name):
            return getattr(hook_relay(*self.plugins), hook)(**arguments)

    def _mistake(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"The target {self.name!r} finds devices of the type {self.hardware.device_type!r}, "
            f"but {what}. Correct its package as docs/porting.md describes, name another target "
            f"in {TARGET_VARIABLE}, or {USE_STOCK}."
        )

    @functools.cached_property
    def accelerator(self) -> "Accelerator":
        import torch

        from vllm_plugin.targets.accelerator import BUILT_IN, Accelerator

        device_type = self.hardware.device_type
        found = self._ask("target_accelerator") or BUILT_IN.get(device_type)
        if found is None:
            raise self._mistake("lacks the hook target_accelerator")
        if not isinstance(found, Accelerator):
            raise self._mistake(f"target_accelerator returns {found!r}, not an Accelerator")
        if (driven := getattr(found, "device_type", None)) != device_type:
            raise self._mistake(f"target_accelerator returns one whose device_type is {driven!r}")
        try:
            torch.device(device_type)
        except RuntimeError:
            raise self._mistake("target_accelerator does not register that with torch") from None
        return found

    def load_accelerator(self) -> None:
        from vllm_plugin.targets.accelerator import use

        use(self.accelerator)

    @functools.cached_property
    def torch_ops(self) -> tuple[str, ...]:
        """The ops that run on their torch references."""
        with attribute_errors_to(self.name):
            return choose_torch_ops(self.name, self._ask("target_torch_ops") or ())

    @property
    def warnings(self) -> list[str]:
        on_torch = self.torch_ops and describe_torch_ops(self.torch_ops)
        return [each for each in (self.hardware.warning, on_torch) if each]

    def _replacements(self, *, of_vllm: bool) -> _Kernels:
        """Return what replaces vLLM's kernels, or what replaces our ops."""
        kernels: _Kernels = {}
        with attribute_errors_to(self.name):
            for each in reversed(self._ask("target_kernels")):
                kernels.update(each)
            for name, kernel in kernels.items():
                takes_a_grid = hasattr(kernel, "__getitem__") and not isinstance(kernel, Sized)
                if not (callable(kernel) or ("." in name and takes_a_grid)):
                    raise self._mistake(f"target_kernels gives {name} as {kernel!r}, not a kernel")
            return {name: kernels[name] for name in kernels if ("." in name) == of_vllm}

    def kernels_of_vllm(self) -> _Kernels:
        """Return the replacements for vLLM's kernels, whose paths must all lead somewhere."""
        kernels = self._replacements(of_vllm=True)
        for path in kernels:
            try:
                pkgutil.resolve_name(path)
            except (ImportError, AttributeError, ValueError) as error:
                raise self._mistake(f"target_kernels names {path}, which is not there") from error
        return kernels

    def card(self, device: "torch.device") -> str:
        """Return the name of a device that is in use."""
        import torch

        is_gpu = device.type == "cuda"
        return torch.cuda.get_device_name(device) if is_gpu else self.hardware.devices[0].name

    def limits(self, device: "torch.device") -> "DeviceLimits":
        from vllm_plugin.ops import runtime
        from vllm_plugin.ops.limits import DeviceLimits
        from vllm_plugin.targets.accelerator import BUILT_IN

        limits = self._ask("target_limits", device=device)
        if limits is None:
            if device.type not in BUILT_IN:
                raise self._mistake("lacks the hook target_limits")
            with attribute_errors_to(self.name):
                return runtime.make_runtime(device).limits
        if not isinstance(limits, DeviceLimits):
            raise self._mistake(f"target_limits returns {limits!r}, not DeviceLimits")
        if limits.device_type != device.type:
            raise self._mistake(f"target_limits returns the device_type {limits.device_type!r}")
        for field in "shared_memory", "multiprocessors":
            if not isinstance(value := getattr(limits, field), int) or value < 1:
                raise self._mistake(f"target_limits gives {field} as {value!r}, not a count")
        return limits

    def configure_kernels(self, device: "torch.device", *, tuned: bool = True) -> "Runtime":
        """Make `vllm_plugin.ops` use this target's limits, tiles and kernels.

        If `tuned`, what `vllm-plugin tune` found on this card overrides the target's tiles.
        """
        from vllm_plugin.log import logger
        from vllm_plugin.ops import runtime
        from vllm_plugin.ops.tiles import TilePolicy
        from vllm_plugin.ops.tuning.policy import TunedTiles
        from vllm_plugin.targets.tables import read_table, table_path

        limits, kernels = self.limits(device), self._replacements(of_vllm=False)
        if self.torch_ops:
            from vllm_plugin.ops.reference import TORCH_OPS

            kernels |= {name: TORCH_OPS[name] for name in self.torch_ops}
        tiles = self._ask("target_tiles", limits=limits)
        if not isinstance(tiles, TilePolicy | None):
            raise self._mistake(f"target_tiles returns {tiles!r}, not an instance of TilePolicy")
        with attribute_errors_to(self.name):
            chosen = runtime.make_runtime(device, limits, tiles, kernels)
        path = table_path(self.name, self.card(device))
        if tuned and (table := read_table(path, limits)):
            logger.info("Using the tuned tiles in %s", path)
            chosen = replace(chosen, tiles=TunedTiles(chosen.tiles, table))
        runtime.configure(chosen)
        return chosen


@contextlib.contextmanager
def attribute_errors_to(name: str) -> Iterator[None]:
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


def hook_relay(*plugins: object) -> pluggy.HookRelay:
    """Register `plugins` with pluggy, and return hooks that call the last of them first."""
    manager = pluggy.PluginManager(hooks.PROJECT)
    manager.add_hookspecs(hooks)
    for plugin in plugins:
        for name in vars(manager.hook):
            if hasattr(plugin, name) and manager.parse_hookimpl_opts(plugin, name) is None:
                raise TypeError(f"{name} lacks @hookimpl, so it would never be called")
        manager.register(plugin)
    manager.check_pending()
    return manager.hook
