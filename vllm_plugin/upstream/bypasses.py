"""The vLLM code that a plugin overrides, patches or replaces, and so bypasses."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import griffe

from vllm_plugin.upstream import strings
from vllm_plugin.upstream.infer import Inference
from vllm_plugin.upstream.lineage import Lineage
from vllm_plugin.upstream.records import is_function
from vllm_plugin.upstream.scopes import Scope
from vllm_plugin.upstream.tree import FunctionNode, in_vllm, syntax
from vllm_plugin.upstream.uses import Contract, Site


@dataclass
class Bypass:
    name: str  # in the plugin's terms, which stay when vLLM's code moves
    subject: str  # how a finding begins
    site: Site
    path: str
    target: griffe.Object | None
    lineage: Lineage | None = None  # of vLLM's classes alone
    shared: frozenset[str] = frozenset()  # members that the plugin's code uses too
    optimisations: set[str] = field(default_factory=set)


def _always_evaluates(node: ast.AST, is_wanted: Callable[[ast.AST], bool]) -> bool:
    match node:
        case ast.IfExp(test=test, body=one, orelse=other):
            sides = (_always_evaluates(side, is_wanted) for side in (one, other))
            return _always_evaluates(test, is_wanted) or all(sides)
        case ast.BoolOp(values=[first, *_]):
            return _always_evaluates(first, is_wanted)
        case ast.Lambda() | ast.FunctionDef() | ast.AsyncFunctionDef():
            return False
    children = ast.iter_child_nodes(node)
    return is_wanted(node) or any(_always_evaluates(child, is_wanted) for child in children)


def _ends_without(body: list[ast.stmt], is_wanted: Callable[[ast.AST], bool]) -> set[str]:
    """How the paths end that neither raise nor evaluate a wanted node: "return" or "next"."""
    ends: set[str] = set()
    for statement in body:
        first: list[ast.AST] = []
        branches: list[list[ast.stmt]] = [[]]
        match statement:
            case ast.If(test=test) | ast.While(test=test) | ast.For(iter=test):
                first, branches = [test], [statement.body, statement.orelse]
            case ast.With(items=items) | ast.AsyncWith(items=items):
                first, branches = [*items], [statement.body]
            case ast.Try():
                is_certain = not _ends_without(statement.finalbody, is_wanted)
                branches = [] if is_certain else [statement.body + statement.orelse]
            case ast.Match(subject=subject, cases=cases):
                first, branches = [subject], [[], *(case.body for case in cases)]
            case _:
                first = [statement]
        if isinstance(statement, ast.Raise) or any(_always_evaluates(n, is_wanted) for n in first):
            return ends
        if isinstance(statement, ast.Return):
            return ends | {"return"}
        inner = {end for branch in branches for end in _ends_without(branch, is_wanted)}
        ends |= inner - {"next"}
        if "next" not in inner:
            return ends
    return ends | {"next"}


def _skips(method: FunctionNode, base: griffe.Object, scope: Scope, inference: Inference) -> bool:
    """Whether an override can return without having called its base."""

    def is_base(node: ast.AST) -> bool:
        if not (isinstance(node, ast.Attribute) and node.attr == base.name):
            return False
        lineage = inference.lineage(inference.evaluate(node.value, scope))
        return lineage is not None and lineage.definition(base.name) is base

    return not any(map(is_base, ast.walk(method))) or bool(_ends_without(method.body, is_base))


def _used_members(method: FunctionNode) -> Iterator[str]:
    for node in ast.walk(method):
        match node:
            case ast.Call(func=ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name)):
                yield name


def overridden(inference: Inference, contract: Contract) -> Iterator[Bypass]:
    seen = set()
    for leaf in contract.classes:
        lineage = inference.lineages.of(leaf)
        vllm_bases = Lineage(tuple(lineage.vllm_classes), lineage.foreign)
        for cls in (cls for cls in lineage.classes if cls in contract.classes):  # mixins too
            for method in syntax(cls).body:
                if not isinstance(method, FunctionNode):
                    continue
                base = lineage.after(cls).definition(method.name)
                if not (base and is_function(base) and in_vllm(base.path)) or (cls, base) in seen:
                    continue
                seen.add((cls, base))
                if _skips(method, base, Scope(cls.module, leaf, method), inference):
                    is_mixin = not inference.lineages.of(cls).vllm_classes
                    name = f"{leaf.name if is_mixin else cls.name}.{method.name}"
                    subject = (
                        f"`{name}` can run in place of `{vllm_bases.classes[0].name}.{base.name}`"
                    )
                    site = replace(contract.classes[cls], line=method.lineno)
                    shared = frozenset(_used_members(method))
                    yield Bypass(name, subject, site, base.path, base, vllm_bases, shared)


def _at(path: str, verb: str, site: Site, inference: Inference) -> Bypass:
    """Describe a bypass of the function, class or module at `path`. A method may be inherited."""
    owner_path, _, last = path.rpartition(".")
    owner, target = inference.tree.lookup(owner_path), inference.tree.lookup(path)
    lineage, name = None, last
    if isinstance(owner, griffe.Class):
        lineage, name = inference.lineages.of(owner), f"{owner.name}.{last}"
        target = lineage.definition(last)
    elif isinstance(target, griffe.Class):
        lineage = inference.lineages.of(target)
    found = target if isinstance(target, griffe.Object) else None
    return Bypass(name, f"{verb} `{name}`", site, path, found, lineage)


def patched(
    inference: Inference, patches: dict[str, Site], reached: set[griffe.Object]
) -> Iterator[Bypass]:
    """Yield the vLLM functions that the plugin patches. One that it also reads is only wrapped."""
    for path, site in patches.items():
        if in_vllm(path) and not site.is_dormant:
            bypass = _at(path, "The plugin patches", site, inference)
            if is_function(bypass.target) and bypass.target not in reached:
                yield bypass


def declared(inference: Inference, contract: Contract) -> Iterator[Bypass]:
    for table, site in contract.declarations:
        for key, paths in zip(table.keys, table.values, strict=True):
            names = strings.values(key, site.scope, inference) if key else []
            for node in getattr(paths, "elts", ()):
                for path in strings.values(node, site.scope, inference):
                    bypass = _at(
                        path, "The plugin bypasses", replace(site, line=node.lineno), inference
                    )
                    yield replace(bypass, optimisations=set(names))
