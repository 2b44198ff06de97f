"""Recognising plugin code that guards against a name missing from vLLM."""

import ast
import contextlib
import re

import griffe
from packaging.version import InvalidVersion, Version

from vllm_plugin.upstream.infer import Inference
from vllm_plugin.upstream.scopes import Scope, local_names
from vllm_plugin.upstream.tree import Tree, in_vllm, last_name, syntax

_ABSENCE_ERRORS = {"ImportError", "ModuleNotFoundError", "AttributeError"}
_PROBES = re.compile(r"hasattr|find_spec|signature|(.*_)?version(_.*)?", re.IGNORECASE)


def forgives(caught: ast.AST | None) -> bool:
    """Whether an `except` clause, or `suppress(...)`, covers a name that is not there."""
    names = {last_name(node) for node in ast.walk(caught)} if caught else {"Exception"}
    return bool(names & {*_ABSENCE_ERRORS, "Exception", "BaseException"})


def leaves(body: list[ast.stmt]) -> bool:
    return bool(body) and isinstance(body[-1], ast.Return | ast.Raise | ast.Continue | ast.Break)


def _probes(expression: ast.AST) -> bool:
    return any(
        _PROBES.fullmatch(last_name(node))
        or (isinstance(node, ast.Call) and last_name(node) == "getattr" and len(node.args) == 3)
        for node in ast.walk(expression)
    )


def is_feature_test(test: ast.expr, scope: Scope, inference: Inference) -> bool:
    """Whether a condition asks what this vLLM has, itself or through a flag."""
    if _probes(test):
        return True
    local = local_names(scope.function, scope.module) if scope.function else {}
    for node in ast.walk(test):
        flag = None
        if isinstance(node, ast.Name):
            if any(how.value and _probes(how.value) for how in local.get(node.id, ())):
                return True
            flag = inference.tree.member(scope.module, node.id)
        elif isinstance(node, ast.Attribute):
            owner = inference.evaluate(node.value, scope)
            if owner and isinstance(owner.obj, griffe.Module):
                flag = inference.tree.member(owner.obj, node.attr)
        if isinstance(flag, griffe.Attribute) and flag.path.partition(".")[0] != "vllm":
            definition = syntax(flag)
            in_try = isinstance(getattr(definition, "parent", None), ast.Try | ast.ExceptHandler)
            if in_try or _probes(definition):
                return True
    return False


def outcome(test: ast.expr, module: griffe.Module, tree: Tree) -> bool | None:
    """Evaluate a test of our `is_older_than` on this vLLM. Return None for any other test."""
    match test:
        case ast.Call(args=[ast.Constant(value=str(limit))]) if last_name(test) == "is_older_than":
            with contextlib.suppress(InvalidVersion):
                return Version(Version(tree.vllm.version or "").base_version) < Version(limit)
            return False  # A checkout without a version is taken to be later than any release.
        case ast.Name(id=name) if name.isupper():
            flag = tree.member(module, name)
            if isinstance(flag, griffe.Attribute) and not in_vllm(flag.path):
                value = getattr(syntax(flag), "value", None)
                return outcome(value, flag.module, tree) if value else None
        case ast.UnaryOp(op=ast.Not(), operand=inner):
            result = outcome(inner, module, tree)
            return None if result is None else not result
        case ast.BoolOp(op=operator, values=parts):
            decisive = isinstance(operator, ast.Or)
            results = {outcome(part, module, tree) for part in parts}
            return decisive if decisive in results else None if None in results else not decisive
    return None


def typing_only(node: ast.If) -> list[ast.stmt]:
    """The branch that only a type checker takes."""
    match node.test:
        case ast.UnaryOp(op=ast.Not(), operand=flag) if last_name(flag) == "TYPE_CHECKING":
            return node.orelse
    return node.body if last_name(node.test) == "TYPE_CHECKING" else []


def is_only_for_typing(module: griffe.Module, name: str) -> bool:
    """Whether a module has a name for type checkers, and not when it runs."""
    member = module.members.get(name)
    if member is None or member.runtime or "__getattr__" in module.members:
        return False
    pending = [syntax(module)]
    while pending:
        match node := pending.pop():
            case ast.If() if never_run := typing_only(node):
                pending += node.orelse if never_run is node.body else node.body
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                if node.name == name:
                    return False
            case ast.alias() if (node.asname or node.name.partition(".")[0]) in (name, "*"):
                return False
            case ast.Name(id=bound, ctx=ast.Store()) if bound == name:
                return False
            case _:
                pending += ast.iter_child_nodes(node)
    return True


def narrowed(function: ast.AST) -> set[str]:
    """Expressions that are tested with isinstance, and so may be more than they are declared."""
    return {
        ast.unparse(node.args[0])
        for node in ast.walk(function)
        if isinstance(node, ast.Call) and last_name(node) == "isinstance" and node.args
    }
