"""vLLM's modules and a plugin's as griffe reads them, each parsed when it is first asked for."""

import ast
import contextlib
import functools
import tokenize
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

from vllm_plugin.upstream.findings import InputError
from vllm_plugin.upstream.index import Index
from vllm_plugin.upstream.plugins import Plugin
from vllm_plugin.upstream.sources import VllmSource

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef


class _KeepSyntax(griffe.Extension):
    """A griffe extension that keeps each object's syntax tree, since griffe drops the code."""

    def on_instance(self, *, node: Any, obj: griffe.Object, **kwargs: Any) -> None:
        obj.extra["upstream"]["node"] = node


def syntax(obj: griffe.Object) -> Any:
    return obj.extra["upstream"].get("node")


def in_vllm(path: str) -> bool:
    return path.partition(".")[0] == "vllm"


def last_name(node: ast.AST) -> str:
    """`c` for `a.b.c`, `a.b.c(...)` and `a.b.c[...]`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Call(func=inner) | ast.Subscript(value=inner):
            return last_name(inner)
    return ""


def decorators(obj: griffe.Object) -> set[str]:
    return {last_name(node) for node in getattr(syntax(obj), "decorator_list", ())}


@contextlib.contextmanager
def within_depth(source: object) -> Iterator[None]:
    """Report too deep a nesting as an InputError: the parser, griffe and our checks all recurse."""
    try:
        yield
    except (RecursionError, MemoryError):  # The parser's own stack ends with the latter.
        raise InputError(f"cannot check {source}: it is nested too deeply") from None


class Tree:
    def __init__(self, plugin: Plugin, vllm: VllmSource) -> None:
        self.plugin = plugin
        self.vllm = vllm
        self._modules: dict[str, griffe.Module | None] = {}
        self._following: set[tuple[str, str]] = set()
        self._extensions = griffe.Extensions(_KeepSyntax())

    @functools.cached_property
    def index(self) -> Index:
        return Index(self.vllm.package)

    def module(self, name: str) -> griffe.Module | None:
        if name not in self._modules:
            self._modules[name] = self._load(name)
        return self._modules[name]

    def _locate(self, name: str) -> Path | None:
        if not in_vllm(name):
            is_folder = any(module.startswith(f"{name}.") for module in self.plugin.modules)
            return self.plugin.modules.get(name, self.plugin.root if is_folder else None)
        stem = self.vllm.package.joinpath(*name.split(".")[1:])
        files = (stem / "__init__.py", stem.with_suffix(".py"), stem.with_suffix(".pyi"))
        # A checkout keeps the folder of a deleted package for as long as its __pycache__.
        is_folder = stem.is_dir() and any(stem.rglob("*.py"))
        return next((file for file in files if file.is_file()), stem if is_folder else None)

    def _load(self, name: str) -> griffe.Module | None:
        parent_name, _, short_name = name.rpartition(".")
        if not short_name or (path := self._locate(name)) is None:
            return None
        parent = self.module(parent_name) if parent_name else None
        try:
            if path.is_dir():
                path, code = path / "__init__.py", ""
            else:
                with tokenize.open(path) as file:
                    code = file.read()
            # The warnings are about escapes in others' strings.
            with warnings.catch_warnings(action="ignore"), within_depth(path):
                # Unlike griffe's loader, `visit` has no way to fall back on importing.
                return griffe.visit(
                    short_name, path, code, parent=parent, extensions=self._extensions
                )
        except InputError:
            raise
        except (SyntaxError, ValueError, OSError) as error:
            raise InputError(f"cannot read {path} as Python: {error}") from error

    def lookup(self, path: str) -> griffe.Object | str | None:
        """The object at a dotted path; a string if it lies in another library; None if absent."""
        if module := self.module(path):
            return module
        parent_path, _, name = path.rpartition(".")
        if not parent_path:
            return path
        parent = self.lookup(parent_path)
        if isinstance(parent, griffe.Module):
            return self.member(parent, name)
        if isinstance(parent, griffe.Class):
            member = parent.members.get(name)
            return member if isinstance(member, griffe.Object) else path
        return None if parent is None else path

    def member(self, module: griffe.Module, name: str) -> griffe.Object | str | None:
        """What a name in a module stands for, through any chain of imports."""
        if (key := (module.path, name)) in self._following:
            return self.module(f"{module.path}.{name}")
        self._following.add(key)
        try:
            return self._member(module, name)
        finally:
            self._following.remove(key)

    def _member(self, module: griffe.Module, name: str) -> griffe.Object | str | None:
        member = module.members.get(name)
        if isinstance(member, griffe.Alias):
            owner_path, _, original = member.target_path.rpartition(".")
            owner = self.module(owner_path)
            found = self.member(owner, original) if owner else self.lookup(member.target_path)
            return found or member.target_path
        if member is not None:
            return member
        if submodule := self.module(f"{module.path}.{name}"):
            return submodule
        for alias in module.members.values():
            if isinstance(alias, griffe.Alias) and alias.name.endswith("/*"):
                source = self.module(alias.target_path)
                if source and (found := self.member(source, name)):
                    return found
        return None

    def binds_unseen(self, module: griffe.Module, name: str) -> bool:
        """Whether a module has the name in a way that griffe does not record."""
        if name.startswith("__"):
            return True
        is_lazy = "__getattr__" in module.members
        pending = [syntax(module)]
        while pending:
            match node := pending.pop():
                case ast.Name(id=bound, ctx=ast.Store()) if bound == name:
                    return True
                case ast.Constant(value=key) if is_lazy and key == name:
                    return True
            if not isinstance(node, FunctionNode | ast.ClassDef) or node.name == "__getattr__":
                pending.extend(ast.iter_child_nodes(node))
        return False

    def file_of(self, obj: griffe.Object) -> str:
        root = self.vllm.package.parent if in_vllm(obj.path) else self.plugin.root
        return Path(str(obj.module.filepath)).relative_to(root).as_posix()
