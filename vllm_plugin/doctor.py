"""`vllm-plugin doctor`. A check returns what it found, or raises with the fix."""

import platform
from collections.abc import Callable
from importlib.metadata import version

from vllm_plugin import __version__
from vllm_plugin.compat.releases import SUPPORTED
from vllm_plugin.compat.untested import check_release, contract_findings
from vllm_plugin.errors import UnsupportedError
from vllm_plugin.targets import toolchain
from vllm_plugin.targets.folders import write_problem
from vllm_plugin.targets.selection import require_target, start_kernels

_REINSTALL = f"Reinstall with `pip install --force-reinstall vllm=={SUPPORTED[-1]}`."


def _versions() -> str:
    packages = ", ".join(f"{name} {version(name)}" for name in ("vllm", "torch", "triton"))
    found = f"plugin {__version__}, {packages}, Python {platform.python_version()}"
    return ". ".join(filter(None, (found, check_release())))


def _target() -> str:
    target = require_target()
    found = f"{target.name}: {', '.join(device.name for device in target.hardware.devices)}"
    return ". ".join([found, *target.warnings])


def _device_type() -> str | None:
    try:
        return require_target().hardware.device_type
    except UnsupportedError:
        return None  # The check of the target reports it.


def _driver() -> str:
    from vllm_plugin.targets.accelerator import BUILT_IN
    from vllm_plugin.targets.cuda import driver_version

    if _device_type() not in (*BUILT_IN, None):
        return "the target's own"
    found = driver_version()
    return f"NVIDIA {found}" if found else "no NVIDIA driver"


def _for_gpus(find: Callable[[], object]) -> Callable[[], str]:
    """Wrap a toolchain check so that it can fail only on CUDA."""

    def check() -> str:
        try:
            return str(find())
        except UnsupportedError as missing:
            if (device_type := _device_type()) in ("cuda", None):
                raise
            if device_type == "cpu":
                return f"not needed by the interpreter. {missing}"
            return f"needed only if this device's Triton builds its launchers. {missing}"

    return check


def _cache_folders() -> str:
    import triton
    from vllm import envs

    folders = {"TRITON_CACHE_DIR": triton.knobs.cache.dir, "VLLM_CACHE_ROOT": envs.VLLM_CACHE_ROOT}
    for variable, folder in folders.items():
        if problem := write_problem(variable, folder):
            raise UnsupportedError(problem)
    return ", ".join(folders.values())


def _other_plugins() -> str:
    from vllm_plugin.targets.rivals import is_allowed, rival_platforms

    if not is_allowed("triton_platform"):
        raise UnsupportedError("VLLM_PLUGINS leaves this plugin out. Add triton_platform to it.")
    if rivals := rival_platforms():
        raise UnsupportedError(
            f"vLLM allows one platform plugin, and {', '.join(rivals)} is active too. "
            "Uninstall it, or set VLLM_PLUGINS=triton_platform."
        )
    return "no rival platform"


def _contract() -> str:
    if breaks := [f"{finding}\n" for finding in contract_findings() if finding.is_break]:
        raise UnsupportedError(
            f"{''.join(breaks)}Upgrade the plugin, or run `pip install vllm=={SUPPORTED[-1]}`."
        )
    return f"holds for vLLM {version('vllm')}"


def _device() -> str:
    from vllm_plugin.targets.accelerator_check import check_accelerator

    target, device = start_kernels()
    accelerator = target.accelerator
    target.kernels_of_vllm()
    check_accelerator(target.name, accelerator, device)
    has_graphs, has_views = accelerator.Graph is not None, accelerator.has_pinned_views
    return (
        f"{device}, {target.limits(device).arch}, collectives by {accelerator.dist_backend}, "
        f"{'' if has_graphs else 'no '}graphs, {'' if has_views else 'no '}pinned views"
    )


def _kernel() -> str:
    _, device = start_kernels()
    import torch

    from vllm_plugin.conformance.kernels import check_op

    check_op("rms_norm", device, torch.bfloat16)
    return f"rms_norm is right on {device}"


# Each check, with the fix to print when its error names none.
_CHECKS: dict[str, tuple[Callable[[], str], str]] = {
    "versions": (_versions, _REINSTALL),
    "target": (_target, "Reinstall the plugin."),
    "driver": (_driver, _REINSTALL),
    "C compiler": (_for_gpus(toolchain.find_compiler), "Point CC at a C compiler."),
    "Python headers": (_for_gpus(toolchain.find_python_header), "Install Python's headers."),
    "cache folders": (_cache_folders, _REINSTALL),
    "other plugins": (_other_plugins, _REINSTALL),
    "vLLM contract": (
        _contract,
        "Install the plugin again with its dependencies; `pip check` names those it lacks.",
    ),
    "device": (_device, "Fix any failure above, and check the device's driver."),
    "kernel launch": (
        _kernel,
        "Fix any failure above, check that the driver is new enough for torch's CUDA, "
        "and run `vllm-plugin conformance`.",
    ),
}


def examine() -> bool:
    """Run and print every check, and return whether all passed."""
    healthy = True
    for name, (check, fix) in _CHECKS.items():
        try:
            verdict, text = "ok", check()
        except Exception as error:
            healthy = False
            verdict = "FAIL"
            text = str(error) if isinstance(error, UnsupportedError) else f"{error!r}. {fix}"
        print(f"{verdict:<6}{name:<16}" + text.replace("\n", "\n" + " " * 22), flush=True)
    return healthy
