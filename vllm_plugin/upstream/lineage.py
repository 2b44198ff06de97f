"""A class's ancestors, across vLLM and the plugin, and where each member comes from."""

import ast
import enum
from collections import namedtuple
from dataclasses import dataclass

import griffe

from vllm_plugin.upstream.scopes import instance_attributes
from vllm_plugin.upstream.tree import Tree, in_vllm, last_name, syntax

# Bases outside both trees whose members are known. Any other, such as nn.Module, may have any.
_KNOWN_BASES = {
    **dict.fromkeys(["object", "ABC", "Generic", "Protocol"], frozenset[str]()),
    **dict.fromkeys(["Enum", "IntEnum"], frozenset({*vars(enum.Enum), *dir(int)})),
    "NamedTuple": frozenset(dir(namedtuple("Empty", ()))),
}


@dataclass(frozen=True)
class Lineage:
    classes: tuple[griffe.Class, ...]  # in method resolution order
    foreign: frozenset[str]  # the last names of the bases that are in neither tree

    @property
    def vllm_classes(self) -> list[griffe.Class]:
        return [cls for cls in self.classes if in_vllm(cls.path)]

    @property
    def is_open(self) -> bool:
        """Whether it may have members that its source does not show."""
        is_dynamic = any("__getattr__" in cls.members for cls in self.classes)
        return is_dynamic or not self.foreign <= _KNOWN_BASES.keys()

    def after(self, cls: griffe.Class) -> "Lineage":
        """What `super()` sees in a method of `cls`."""
        return Lineage(self.classes[self.classes.index(cls) + 1 :], self.foreign)

    def owner(self, name: str) -> griffe.Class | None:
        declared = (cls for cls in self.classes if name in cls.members)
        assigned = (cls for cls in self.classes if name in instance_attributes(cls))
        return next(declared, None) or next(assigned, None)

    def definition(self, name: str) -> griffe.Object | None:
        member = next((cls.members[name] for cls in self.classes if name in cls.members), None)
        return member if isinstance(member, griffe.Object) else None

    def has_from_python(self, name: str) -> bool:
        known = (_KNOWN_BASES.get(base, ()) for base in self.foreign)
        return name.startswith("__") or any(name in members for members in known)

    def names(self) -> set[str]:
        return {name for cls in self.classes for name in (*cls.members, *instance_attributes(cls))}


class Lineages:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._known: dict[griffe.Class, Lineage] = {}

    def _base(self, node: ast.expr, module: griffe.Module) -> griffe.Object | str | None:
        match node:
            case ast.Subscript(value=generic):
                return self._base(generic, module)
            case ast.Name(id=name):
                return self._tree.member(module, name)
            case ast.Attribute(value=value, attr=name):
                owner = self._base(value, module)
                if isinstance(owner, griffe.Object):
                    return self._tree.lookup(f"{owner.path}.{name}")
        return None

    def of(self, cls: griffe.Class) -> Lineage:
        if cls not in self._known:
            self._known[cls] = Lineage((cls,), frozenset({"itself"}))  # for `class A(A)`
            self._known[cls] = self._linearize(cls)
        return self._known[cls]

    def _linearize(self, cls: griffe.Class) -> Lineage:
        parents = []
        foreign: set[str] = set()
        for node in syntax(cls).bases:
            base = self._base(node, cls.module)
            if isinstance(base, griffe.Class) and base is not cls:
                parents.append(self.of(base))
                foreign |= parents[-1].foreign
            else:
                foreign.add(last_name(node))
        if any(last_name(keyword.value) == "ABCMeta" for keyword in syntax(cls).keywords):
            foreign.add("ABC")
        orders = [list(parent.classes) for parent in parents]
        try:
            ancestors = griffe.c3linear_merge(*orders, [order[0] for order in orders])
        except ValueError:
            ancestors = list(dict.fromkeys(ancestor for order in orders for ancestor in order))
        return Lineage((cls, *ancestors), frozenset(foreign))
