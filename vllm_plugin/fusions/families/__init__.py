"""A file for each arrangement of a layer's norms and blocks.

Each has `matches(layer)`, which goes by the names of its modules, and `fuse(layer, rotary)`.
docs/adding-a-model.md shows how to write one.
"""

import functools
import importlib
import pkgutil
from types import ModuleType

from vllm_plugin.fusions.blocks.rotary import RotaryOfModel
from vllm_plugin.fusions.layer import Branch
from vllm_plugin.fusions.parts import Parts, unrecognised


@functools.cache
def _families() -> list[ModuleType]:
    found = pkgutil.iter_modules(__path__, f"{__name__}.")
    return [importlib.import_module(module.name) for module in found]


def fuse_layer(layer: Parts, rotary: RotaryOfModel) -> list[Branch]:
    """Return the branches of the one family that matches a layer."""
    families = [family for family in _families() if family.matches(layer)]
    if len(families) != 1:
        raise unrecognised(layer.module)
    branches: list[Branch] = families[0].fuse(layer, rotary)
    return branches
