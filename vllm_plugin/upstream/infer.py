"""Type inference for expressions, from imports, annotations and plain assignments.

None means unknown. What is read from such a value can only be checked by its name.
"""

import ast
import re
from dataclasses import dataclass, replace

import griffe

from vllm_plugin.upstream.lineage import Lineage, Lineages
from vllm_plugin.upstream.scopes import Binding, Scope, instance_attributes, local_names
from vllm_plugin.upstream.tree import FunctionNode, Tree, decorators, in_vllm, last_name, syntax

_WRAPPERS = {"Optional", "ClassVar", "Final", "Annotated", "SkipValidation", "InitVar"}
_SEQUENCES = {"list", "List", "Sequence", "Iterable", "Iterator", "set"}
# Libraries that never hand out an object of vLLM's, as `torch.nn` and `copy` may.
_DATA_LIBRARIES = re.compile(
    r"(torch(?!\.nn\b)|numpy|triton|transformers|packaging|psutil"
    r"|argparse|ast|json|logging|math|os|pathlib|platform|re|shutil|subprocess|time)(\..*)?"
)
_DATA_TYPES = {"str", "bytes", "int", "float", "bool"}


@dataclass(frozen=True)
class Value:
    obj: griffe.Object  # a module, a class or a function
    is_instance: bool = False  # of the class; for a function, that it was reached through one
    receiver: griffe.Class | None = None  # the class of a method's `self`, or of `super()`'s
    nesting: int = 0  # how many lists deep the instance is


DATA = Value(griffe.Attribute("data"), is_instance=True)  # a tensor, a string: nothing of vLLM's


def _is_any(annotation: ast.expr | None) -> bool:
    return annotation is not None and last_name(annotation) == "Any"


class Inference:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.lineages = Lineages(tree)
        self._bound: dict[tuple[Binding, Scope], Value | None] = {}

    def lineage(self, value: Value | None) -> Lineage | None:
        """Where the attributes of a class, an instance or `super()` are looked up."""
        if value is None or value.nesting or not isinstance(value.obj, griffe.Class):
            return None
        if value.receiver:
            return self.lineages.of(value.receiver).after(value.obj)
        return self.lineages.of(value.obj)

    def evaluate(self, node: ast.AST | None, scope: Scope) -> Value | None:
        match node:
            case ast.Name(id=name):
                return self._name(name, scope)
            case ast.Attribute(value=owner, attr=name):
                is_torch_nn = name == "nn" and last_name(owner) == "torch"
                return None if is_torch_nn else self.attribute(self.evaluate(owner, scope), name)
            case ast.Constant(value=str()) | ast.JoinedStr():
                return DATA
            case ast.Call(func=ast.Name(id="super"), args=[start, instance]):
                return self._super(self.evaluate(start, scope), self.evaluate(instance, scope))
            case ast.Call(func=ast.Name(id="super")) if scope.cls and scope.function:
                for cls in self.lineages.of(scope.cls).classes:
                    if scope.function in syntax(cls).body:
                        return Value(cls, is_instance=True, receiver=scope.cls)
            case ast.Call(args=[ast.Constant(value=str(name))]) if (
                last_name(node) == "import_module"
            ):
                return self._value_of(self.tree.module(name)) if in_vllm(name) else None
            case ast.Subscript(
                value=ast.Attribute(value=ast.Name(id="sys"), attr="modules"),
                slice=ast.Constant(value=str(name)),
            ) if in_vllm(name):
                return self._value_of(self.tree.module(name))
            case ast.Call(func=function) if callee := self.evaluate(function, scope):
                if callee == DATA:
                    return DATA
                if isinstance(callee.obj, griffe.Function):
                    return self._annotated(syntax(callee.obj).returns, Scope(callee.obj.module))
                if isinstance(callee.obj, griffe.Class) and not callee.is_instance:
                    return Value(callee.obj, is_instance=True)
            case ast.Subscript(value=items, slice=index):
                return self._item(self.evaluate(items, scope), index)
            case ast.BinOp(left=left):
                return DATA if self.evaluate(left, scope) == DATA else None
            case ast.NamedExpr(value=value):
                return self.evaluate(value, scope)
        return None

    def _super(self, start: Value | None, instance: Value | None) -> Value | None:
        """Evaluate `super(Start, self)`, where `Start` may be any of the instance's classes."""
        lineage = self.lineage(instance)
        if start is None or lineage is None or start.obj not in lineage.classes:
            return None
        return Value(start.obj, is_instance=True, receiver=lineage.classes[0])

    def attribute(self, owner: Value | None, name: str) -> Value | None:
        if owner == DATA:
            return DATA
        if owner and isinstance(owner.obj, griffe.Module):
            return self._value_of(self.tree.member(owner.obj, name))
        if owner is None or (lineage := self.lineage(owner)) is None:
            return None
        assert isinstance(owner.obj, griffe.Class)
        receiver = owner.receiver or owner.obj
        member = lineage.definition(name)
        if member and _is_any(getattr(syntax(member), "annotation", None)):
            # A subclass may hide the type from its type checker. vLLM's classes still tell it.
            vllm_bases = (cls for cls in lineage.vllm_classes if cls is not member.parent)
            lineage = Lineage(tuple(vllm_bases), lineage.foreign)
            member = lineage.definition(name)
        if isinstance(member, griffe.Function):
            return Value(member, owner.is_instance, receiver)
        if member and not isinstance(syntax(member), ast.Assign):
            return self._value_of(member)
        for cls in lineage.classes:
            if assigned := instance_attributes(cls).get(name):
                scoped = [(how, Scope(cls.module, receiver, method)) for method, how in assigned]
                return self._agreed(name, scoped)
        return None

    def _name(self, name: str, scope: Scope) -> Value | None:
        if scope.function and (bindings := local_names(scope.function, scope.module).get(name)):
            return self._agreed(name, [(binding, scope) for binding in bindings])
        if scope.outer:
            return self._name(name, scope.outer)
        return self._value_of(self.tree.member(scope.module, name))

    def _value_of(self, obj: griffe.Object | str | None) -> Value | None:
        if isinstance(obj, str):
            return DATA if _DATA_LIBRARIES.fullmatch(obj) else None
        if not isinstance(obj, griffe.Attribute):
            return Value(obj) if isinstance(obj, griffe.Object) else None
        node = syntax(obj)
        annotation = getattr(node, "returns", None) or getattr(node, "annotation", None)
        binding = Binding(annotation, value=getattr(node, "value", None))
        return self._follow(obj.name, binding, Scope(obj.module))

    def _agreed(self, name: str, bindings: list[tuple[Binding, Scope]]) -> Value | None:
        """Return the value that all of a name's bindings agree on, or None. Order is ignored."""
        values = {
            self._follow(name, binding, scope)
            for binding, scope in bindings
            if binding.annotation or not isinstance(binding.value, ast.Constant)
        }
        return values.pop() if len(values) == 1 else None

    def _follow(self, name: str, binding: Binding, scope: Scope) -> Value | None:
        if (key := (binding, scope)) not in self._bound:
            self._bound[key] = None  # ends `x = x.next`
            self._bound[key] = self._resolve(name, binding, scope)
        return self._bound[key]

    def _resolve(self, name: str, binding: Binding, scope: Scope) -> Value | None:
        if binding.imported:
            path, _, last = binding.imported.rpartition(".")
            module = self.tree.module(path)
            found = self.tree.member(module, last) if module else self.tree.module(last)
            return self._value_of(found if module or (found and not path) else binding.imported)
        if binding.parameter == 0 and name in ("self", "cls") and scope.cls:
            return Value(scope.cls, is_instance=name == "self")
        if binding.annotation and not _is_any(binding.annotation):
            return self._annotated(binding.annotation, scope)
        if binding.parameter is not None:
            return self._inherited_parameter(name, scope)
        if binding.item_of:
            return self._item(self.evaluate(binding.item_of, scope))
        return self.evaluate(binding.value, scope)

    def _inherited_parameter(self, name: str, scope: Scope) -> Value | None:
        """Infer an override's unannotated parameter from vLLM's base method."""
        if scope.cls is None or not isinstance(scope.function, FunctionNode):
            return None
        for cls in self.lineages.of(scope.cls).classes:
            base = cls.members.get(scope.function.name)
            if isinstance(base, griffe.Function) and in_vllm(cls.path) and name in base.parameters:
                declared = local_names(syntax(base), cls.module).get(name, [Binding()])[0]
                return self._annotated(declared.annotation, Scope(cls.module))
        return None

    @staticmethod
    def _item(items: Value | None, index: ast.expr | None = None) -> Value | None:
        if items == DATA or (items and items.nesting and isinstance(index, ast.Slice)):
            return items
        return replace(items, nesting=items.nesting - 1) if items and items.nesting else None

    def _annotated(self, node: ast.expr | None, scope: Scope) -> Value | None:
        match node:
            case ast.Constant(value=str(text)):
                try:
                    return self._annotated(ast.parse(text, mode="eval").body, scope)
                except (SyntaxError, ValueError):
                    return None
            case ast.Name(id=name) if name in _DATA_TYPES:
                return DATA
            case ast.BinOp(left=inner, right=ast.Constant(value=None)):
                return self._annotated(inner, scope)
            case ast.Subscript(value=generic, slice=inner):
                if last_name(generic) in _WRAPPERS:
                    first = inner.elts[0] if isinstance(inner, ast.Tuple) else inner
                    return self._annotated(first, scope)
                if last_name(generic) in _SEQUENCES and (item := self._annotated(inner, scope)):
                    return replace(item, nesting=item.nesting + 1)
                return self._annotated(generic, scope)
        value = self.evaluate(node, scope)
        if value and isinstance(value.obj, griffe.Class) and not value.is_instance:
            return Value(value.obj, is_instance=True)
        return DATA if value == DATA and not isinstance(node, ast.BinOp) else None


def takes_receiver(method: Value) -> bool:
    """Whether Python supplies the first argument of a call."""
    labels = decorators(method.obj)
    return "classmethod" in labels or (method.is_instance and "staticmethod" not in labels)
