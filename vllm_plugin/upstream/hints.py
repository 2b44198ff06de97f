"""What to use in place of something that vLLM removed or deprecated."""

import ast
import difflib
import re
from collections.abc import Iterable

import griffe

from vllm_plugin.upstream.tree import Tree, last_name, syntax

_PLATFORM = "vllm.platforms.interface.Platform"


def similar(name: str, candidates: Iterable[str]) -> str | None:
    others = sorted(other for other in candidates if not other.startswith("__"))
    matches = difflib.get_close_matches(name, others, n=3, cutoff=0.7)
    return " or ".join(f"`{match}`" for match in matches) or None


def new_home(tree: Tree, old_path: str) -> str | None:
    paths = tree.index.top_level(old_path.rpartition(".")[2]) - {old_path}
    if not 0 < len(paths) <= 5:  # a name that many modules define, like `logger`, did not move
        return None
    return difflib.get_close_matches(old_path, sorted(paths), n=1, cutoff=0)[0]


def platform_hook(tree: Tree, name: str, home: str | None = None) -> str | None:
    """The method of `Platform` that has this name, or that the function at `home` only calls."""
    moved = tree.lookup(home) if home else None
    match syntax(moved).body if isinstance(moved, griffe.Function) else []:
        case [*_, ast.Return(value=ast.Call(func=ast.Attribute(value=owner, attr=called)))]:
            name = called if last_name(owner) == "current_platform" else name
    hook = tree.lookup(f"{_PLATFORM}.{name}")
    return f"the platform hook `Platform.{name}`" if isinstance(hook, griffe.Function) else None


def deprecation(obj: griffe.Object | None) -> str | None:
    """vLLM's own notice, if it marks the object as deprecated."""
    if obj is None or obj.is_module:
        return None
    node = syntax(obj)
    notices = [mark for mark in getattr(node, "decorator_list", ()) if _is_mark(mark)]
    for statement in getattr(node, "body", ()):  # a warning under an `if` is about some argument
        match statement:
            case ast.Expr(value=ast.Call() as call) if last_name(call).startswith("warn"):
                notices += [call] * ("deprecat" in ast.unparse(call).lower())
    for notice in notices:
        texts = [part.value for part in ast.walk(notice) if isinstance(part, ast.Constant)]
        return " ".join(" ".join(text for text in texts if isinstance(text, str)).split())
    docstring = obj.docstring.value if obj.docstring else ""
    if re.match(r"\W*deprecated", docstring, re.IGNORECASE):
        return " ".join(docstring.partition("\n\n")[0].split())
    return None


def _is_mark(decorator: ast.expr) -> bool:
    return last_name(decorator) == "deprecated"
