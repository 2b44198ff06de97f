"""The values of a string expression, as far as constants and loops over constants tell."""

import ast
import itertools
from collections.abc import Iterable, Iterator

import griffe

from vllm_plugin.upstream.infer import Inference
from vllm_plugin.upstream.scopes import Binding, Scope, local_names
from vllm_plugin.upstream.tree import last_name, syntax

_COLLECTIONS = {"frozenset", "set", "tuple", "list", "sorted"}
_MOST_STEPS = 12  # ends `name = name + "s"`


def values(node: ast.expr, scope: Scope, inference: Inference) -> list[str]:
    """List every string that `node` may be, or nothing if that is unknown."""
    return sorted(set(_Folder(inference).strings(node, scope, _MOST_STEPS)))


class _Folder:
    def __init__(self, inference: Inference) -> None:
        self._inference = inference

    def strings(self, node: ast.expr, scope: Scope, steps: int) -> Iterator[str]:
        match node:
            case ast.Constant(value=str(text)):
                yield text
            case ast.JoinedStr(values=parts):
                yield from self._concatenated(parts, scope, steps)
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                yield from self._concatenated([left, right], scope, steps)
            case ast.FormattedValue(value=value, conversion=-1, format_spec=None):
                yield from self.strings(value, scope, steps)
            case ast.IfExp(body=one, orelse=other):
                yield from self.strings(one, scope, steps)
                yield from self.strings(other, scope, steps)
        for binding, home in self._bindings(node, scope) if steps else ():
            if binding.value:
                yield from self.strings(binding.value, home, steps - 1)
            elif binding.item_of:
                yield from self._items(binding.item_of, home, steps - 1)

    def _concatenated(self, parts: Iterable[ast.expr], scope: Scope, steps: int) -> Iterator[str]:
        choices = [set(self.strings(part, scope, steps // 2)) for part in parts]
        return map("".join, itertools.product(*choices))

    def _items(self, node: ast.expr, scope: Scope, steps: int) -> Iterator[str]:
        match node:
            case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
                for item in items:
                    fold = self._items if isinstance(item, ast.Starred) else self.strings
                    yield from fold(item, scope, steps)
            case ast.Dict(keys=keys):
                for key in filter(None, keys):
                    yield from self.strings(key, scope, steps)
            case ast.Starred(value=inner):
                yield from self._items(inner, scope, steps)
            case ast.Call(args=[inner]) if last_name(node) in _COLLECTIONS:
                yield from self._items(inner, scope, steps)
        for binding, home in self._bindings(node, scope) if steps else ():
            if binding.value:
                yield from self._items(binding.value, home, steps - 1)

    def _bindings(self, node: ast.expr, scope: Scope) -> list[tuple[Binding, Scope]]:
        found = None
        if isinstance(node, ast.Name):
            if scope.function and (local := local_names(scope.function, scope.module).get(node.id)):
                return [(binding, scope) for binding in local]
            if scope.outer:
                return self._bindings(node, scope.outer)
            found = self._inference.tree.member(scope.module, node.id)
        elif isinstance(node, ast.Attribute):
            owner = self._inference.evaluate(node.value, scope)
            if owner and isinstance(owner.obj, griffe.Module):
                found = self._inference.tree.member(owner.obj, node.attr)
        if not isinstance(found, griffe.Attribute):
            return []
        return [(Binding(value=getattr(syntax(found), "value", None)), Scope(found.module))]
