"""An example target: the device that `auto` would find, with other tiles and one kernel of its own.

This module is imported before the device is known, so it leaves Triton to its hooks.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm_plugin.targets import hookimpl

if TYPE_CHECKING:
    from vllm_plugin.ops.tiles import TilePolicy


@hookimpl
def target_base() -> str:
    # Without a `target_detect` of its own, a target is used only when it is named.
    return "auto"


@hookimpl
def target_tiles() -> "TilePolicy":
    from vllm_target_example.tiles import ShortTiles

    return ShortTiles()


@hookimpl
def target_kernels() -> dict[str, Callable[..., Any]]:
    from vllm_target_example.kernels import silu_and_mul

    return {"silu_and_mul": silu_and_mul}
