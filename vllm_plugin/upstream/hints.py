"""What to use in place of something that vLLM removed or deprecated."""

import ast
import difflib
import functools
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import griffe

from vllm_plugin.upstream.tree import last_name, syntax

_DEFINITION = re.compile(r"\n(?:(?:class|def|async def) (\w+)|(\w+)(?:: | = ))")


def similar(name: str, candidates: Iterable[str]) -> str | None:
    others = sorted(other for other in candidates if not other.startswith("__"))
    matches = difflib.get_close_matches(name, others, n=3, cutoff=0.7)
    return " or ".join(f"`{match}`" for match in matches) or None


class Definitions:
    """Where vLLM defines each top-level name. A text search: parsing all of it takes a minute."""

    def __init__(self, package: Path) -> None:
        self._package = package

    @functools.cached_property
    def _paths(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for file in sorted(self._package.rglob("*.py")):
            parts = file.relative_to(self._package.parent).with_suffix("").parts
            module = ".".join(parts).removesuffix(".__init__")
            paths[module.rpartition(".")[2]].append(module)
            for match in _DEFINITION.finditer("\n" + file.read_text(errors="replace")):
                paths[match[1] or match[2]].append(f"{module}.{match[1] or match[2]}")
        return paths

    def new_home(self, old_path: str) -> str | None:
        paths = set(self._paths.get(old_path.rpartition(".")[2], ())) - {old_path}
        if not 0 < len(paths) <= 5:  # a name that many modules define, like `logger`, did not move
            return None
        return difflib.get_close_matches(old_path, paths, n=1, cutoff=0)[0]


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
