"""Digests of what code does: equal across comments, docstrings, annotations, layout and Pythons."""

import ast
import hashlib
from collections.abc import Iterator
from typing import Any

from vllm_plugin.upstream.tree import FunctionNode, last_name

STUB = "-"  # the digest of a function that does nothing

_NO_MEANING = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx"}
_TYPING_DECORATORS = {"override", "final", "deprecated"}


def _is_inert(node: Any) -> bool:
    match node:
        case ast.Expr(value=ast.Constant()) | ast.Pass() | ast.AnnAssign(value=None):
            return True
    return False


def _joined(parts: list[ast.expr]) -> list[ast.expr | str]:
    """Merge an f-string's literal parts, which each Python cuts differently."""
    joined: list[Any] = [""]
    for part in parts:
        if isinstance(part, ast.Constant):
            joined[-1] += part.value
        else:
            joined += [part, ""]
    return joined


def _fields(node: ast.AST) -> tuple[str, dict[str, Any]]:
    """A node's kind, and those of its fields that bear on what it does."""
    match node:
        case ast.AnnAssign(target=target, value=assigned):
            return "Assign", {"targets": [target], "value": assigned}
        case ast.JoinedStr(values=parts):
            return "JoinedStr", {"values": _joined(parts)}
    fields = {}
    for name, value in ast.iter_fields(node):
        if name == "decorator_list":
            value = [each for each in value if last_name(each) not in _TYPING_DECORATORS]
        elif isinstance(value, list):
            value = [each for each in value if not (isinstance(each, ast.stmt) and _is_inert(each))]
        if name not in _NO_MEANING and value is not None and value != []:
            fields[name] = value
    return type(node).__name__, fields


def _tokens(root: ast.AST) -> Iterator[Any]:
    """Every node and value under `root`, each after what says where in the tree it is."""
    pending: list[Any] = [root]
    while pending:
        yield (item := pending.pop())
        if isinstance(item, ast.AST):
            kind, fields = _fields(item)
            yield (kind, *sorted(fields))
            pending += [fields[name] for name in sorted(fields)]
        elif isinstance(item, list):
            yield len(item)
            pending += item


def walk(root: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, without annotations."""
    return (token for token in _tokens(root) if isinstance(token, ast.AST))


def is_stub(node: ast.AST) -> bool:
    if not isinstance(node, FunctionNode):
        return False
    match [statement for statement in node.body if not _is_inert(statement)]:
        case [] | [ast.Return(value=None | ast.Constant(value=None))]:
            return True
        case [ast.Raise(exc=ast.expr() as error)]:
            return last_name(error) == "NotImplementedError"
    return False


def digest(node: ast.AST) -> str:
    if is_stub(node):
        return STUB
    values = [token for token in _tokens(node) if not isinstance(token, ast.AST | list)]
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:6]
