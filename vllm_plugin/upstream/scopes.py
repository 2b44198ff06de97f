"""What a function binds its local names to, and a class the attributes of its instances."""

import ast
import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import griffe

from vllm_plugin.upstream.tree import FunctionNode, syntax


@dataclass(frozen=True)
class Binding:
    """One way in which a name gets its value. With nothing set, a way that is not followed."""

    annotation: ast.expr | None = None
    value: ast.expr | None = None
    item_of: ast.expr | None = None
    imported: str | None = None
    parameter: int | None = None


@dataclass(frozen=True)
class Scope:
    module: griffe.Module
    cls: griffe.Class | None = None  # the class of `self`, which may inherit the function
    function: FunctionNode | ast.Lambda | None = None
    outer: "Scope | None" = None


def absolute(node: ast.ImportFrom, module: griffe.Module) -> str:
    parts = module.path.split(".")
    kept = len(parts) - node.level + module.is_init_module if node.level else 0
    return ".".join(filter(None, [*parts[: max(kept, 0)], node.module]))


def _unpacked(target: ast.expr, binding: Binding) -> Iterator[tuple[ast.AST, Binding]]:
    if not isinstance(target, ast.Tuple | ast.List):
        yield target, binding
        return
    values = binding.value.elts if isinstance(binding.value, ast.Tuple) else []
    has_star = any(isinstance(part, ast.Starred) for part in target.elts + values)
    if len(values) == len(target.elts) and not has_star:
        for part, value in zip(target.elts, values, strict=True):
            yield from _unpacked(part, Binding(value=value))
    else:
        yield from ((part, Binding()) for part in ast.walk(target))


def _assignments(root: ast.AST, *, in_expressions: bool) -> Iterator[tuple[ast.AST, Binding]]:
    """Every target under `root`, and every import and definition, outside nested definitions."""
    pending = list(ast.iter_child_nodes(root))
    targets: list[ast.expr]
    while pending:
        match node := pending.pop():
            case ast.Name() | ast.Constant() | ast.Attribute():  # first, since most nodes are
                continue
            case ast.expr() if not in_expressions:
                continue
            case ast.Call() | ast.keyword():
                targets = []
            case ast.Assign(targets=targets, value=value):
                binding = Binding(value=value)
            case ast.AnnAssign(target=target, annotation=annotation, value=assigned):
                targets, binding = [target], Binding(annotation, assigned)
            case ast.NamedExpr(target=name, value=value):
                targets, binding = [name], Binding(value=value)
            case ast.For(target=target, iter=items) | ast.comprehension(target=target, iter=items):
                targets, binding = [target], Binding(item_of=items)
            case ast.withitem(optional_vars=ast.expr() as target):
                targets, binding = [target], Binding()
            case ast.ExceptHandler(name=str(bound)) | ast.MatchAs(name=str(bound)):
                targets, binding = [ast.Name(bound, ast.Store())], Binding()
            case ast.Import() | ast.ImportFrom() | ast.ClassDef():
                yield node, Binding()
                continue
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                yield node, Binding()
                continue
            case _:
                targets = []
        for target in targets:
            yield from _unpacked(target, binding)
        pending.extend(ast.iter_child_nodes(node))


@functools.cache
def local_names(
    function: FunctionNode | ast.Lambda, module: griffe.Module
) -> dict[str, list[Binding]]:
    names = defaultdict(list)
    arguments = function.args
    for index, argument in enumerate(arguments.posonlyargs + arguments.args + arguments.kwonlyargs):
        names[argument.arg].append(Binding(annotation=argument.annotation, parameter=index))
    for rest in filter(None, (arguments.vararg, arguments.kwarg)):
        names[rest.arg].append(Binding())
    for target, binding in _assignments(function, in_expressions=True):
        match target:
            case ast.Name(id=name, ctx=ast.Store()):
                names[name].append(binding)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                names[target.name].append(binding)
            case ast.Import():
                for alias in target.names:
                    path = alias.name if alias.asname else alias.name.partition(".")[0]
                    names[alias.asname or path].append(Binding(imported=path))
            case ast.ImportFrom():
                for alias in target.names:
                    path = f"{absolute(target, module)}.{alias.name}"
                    names[alias.asname or alias.name].append(Binding(imported=path))
    return dict(names)


@functools.cache
def instance_attributes(cls: griffe.Class) -> dict[str, list[tuple[FunctionNode, Binding]]]:
    """Collect the attributes that any method assigns; griffe looks in `__init__` alone."""
    attributes = defaultdict(list)
    for method in syntax(cls).body:
        if isinstance(method, FunctionNode):
            for target, binding in _assignments(method, in_expressions=False):
                match target:
                    case ast.Attribute(value=ast.Name(id="self" | "cls"), ctx=ast.Store()):
                        attributes[target.attr].append((method, binding))
    return dict(attributes)


def forget() -> None:
    """Let go of the syntax trees, which a serving process would otherwise keep for good."""
    local_names.cache_clear()
    instance_attributes.cache_clear()
