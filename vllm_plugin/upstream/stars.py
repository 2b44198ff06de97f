"""Names that a module takes from vLLM through `import *`."""

import builtins
from collections.abc import Iterator

import griffe

from vllm_plugin.upstream.scopes import Scope, local_names
from vllm_plugin.upstream.tree import Tree, in_vllm


def sources(tree: Tree, module: griffe.Module, seen: frozenset[str] = frozenset()) -> Iterator[str]:
    """The modules that it star-imports, itself or through others of the plugin's."""
    for alias in module.members.values():
        if isinstance(alias, griffe.Alias) and alias.name.endswith("/*"):
            path = alias.target_path
            yield path
            if not in_vllm(path) and path not in seen and (ours := tree.module(path)):
                yield from sources(tree, ours, seen | {path})


def exports(tree: Tree, module: griffe.Module, name: str) -> bool:
    if module.exports is not None and all(isinstance(each, str) for each in module.exports):
        return name in module.exports
    is_there = tree.member(module, name) or tree.binds_unseen(module, name)
    return bool(is_there) and not name.startswith("_")


def is_bound(tree: Tree, name: str, scope: Scope) -> bool:
    """Whether the name has a meaning without any star import."""
    if scope.function and name in local_names(scope.function, scope.module):
        return True
    if scope.outer:
        return is_bound(tree, name, scope.outer)
    if scope.cls and not scope.function and name in scope.cls.members:
        return True
    is_declared = name in scope.module.members or hasattr(builtins, name)
    return is_declared or tree.binds_unseen(scope.module, name)
