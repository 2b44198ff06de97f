"""Other platforms that vLLM could run on this machine."""

from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points

from vllm import envs


def claims_machine(detect: Callable[[], str | None]) -> bool:
    """Return whether a platform plugin's detector finds its devices here."""
    try:
        return detect() is not None
    except Exception:
        return False  # vLLM, too, takes a failing detector for an absent platform, and logs it.


def is_allowed(name: str) -> bool:
    """Return whether VLLM_PLUGINS lets vLLM load the plugin of this name."""
    return envs.VLLM_PLUGINS is None or name in envs.VLLM_PLUGINS


def rival_platforms() -> list[str]:
    """List the other platform plugins that are active. vLLM allows one at a time."""

    def is_rival(point: EntryPoint) -> bool:
        ours = point.module == "vllm_plugin.entry_points"
        return not ours and is_allowed(point.name) and claims_machine(lambda: point.load()())

    return [point.name for point in entry_points(group="vllm.platform_plugins") if is_rival(point)]
