"""The code that gives one of vLLM's functions its meaning.

That is its body, the helpers and constants that it reaches in its class and its module, the
functions outside its class that set an attribute which it reads, and the places that call those.
"""

import ast
import re
import textwrap
from collections.abc import Iterable, Iterator, Set

import griffe

from vllm_plugin.upstream import digests
from vllm_plugin.upstream.findings import Excerpt
from vllm_plugin.upstream.index import short_name
from vllm_plugin.upstream.infer import Inference
from vllm_plugin.upstream.lineage import Lineage
from vllm_plugin.upstream.scopes import Scope
from vllm_plugin.upstream.tree import FunctionNode, in_vllm, last_name, syntax

# By name: `.helper` in the class, `helper` beside it, `@module.writer`, `@module.caller>writer`.
Record = dict[str, Excerpt]

_FEW = 3  # classes with an attribute of one name. Up to here, the name alone says whose it is.


def is_function(obj: griffe.Object | str | None) -> bool:
    """Return whether an object is a function or a property, which griffe lists as an attribute."""
    return isinstance(obj, griffe.Object) and isinstance(syntax(obj), FunctionNode)


def describe(name: str, cls: str) -> str:
    """Format a name in a record for a finding's message."""
    if name.startswith("@"):
        function, _, writer = name[1:].partition(">")
        if writer:
            return f"the call of `{writer}` in `vllm.{function}`"
        return f"`vllm.{function}`, which sets what it reads"
    return f"`{cls}{name}`" if name.startswith(".") else f"`{name}`"


def _is_constant(obj: griffe.Object) -> bool:
    """Recognise a constant: assigned in a module's or class's body, and not from a call."""
    node = syntax(obj)
    if not isinstance(node, ast.Assign | ast.AnnAssign) or isinstance(node.value, ast.Call | None):
        return False
    return obj.parent is not None and node in syntax(obj.parent).body


def _functions(module: griffe.Module) -> Iterator[griffe.Object]:
    for member in module.members.values():
        inner = member.members.values() if isinstance(member, griffe.Class) else [member]
        yield from (each for each in inner if isinstance(each, griffe.Object) and is_function(each))


class Records:
    def __init__(self, inference: Inference) -> None:
        self._inference, self._tree = inference, inference.tree
        self._excerpts: dict[ast.AST, Excerpt] = {}
        self._uses: dict[griffe.Object, list[ast.AST]] = {}
        self._lines: dict[str, list[str]] = {}
        self._calls: dict[griffe.Object, Record] = {}
        self._writers: dict[tuple[Lineage, str], Record] = {}

    def of(
        self,
        roots: Iterable[griffe.Object],
        lineage: Lineage | None,
        shared: Set[str],
        *,
        in_folder: bool,
    ) -> Record:
        """The record of these functions.

        `shared` are members that the plugin calls too, and so does not bypass. `in_folder` also
        follows helpers into the modules beside a root's, which is where kernels often are.
        """
        record: Record = {}
        read: set[str] = set()
        pending = list(roots)
        folders = {root.module.path.rpartition(".")[0] for root in pending if in_folder}
        while pending:
            obj = pending.pop()
            name = obj.path.removeprefix(f"{obj.module.path}.")
            if lineage and lineage.definition(obj.name) is obj:
                name = f".{obj.name}"
            if name in record:
                continue
            record[name] = self._excerpt(obj.module, syntax(obj))
            if record[name].digest == digests.STUB:
                continue
            own = lineage if lineage and obj.parent in lineage.classes else None
            for node in self._nodes(obj):
                found = None
                match node:
                    case ast.Name(id=used, ctx=ast.Load()):
                        found = self._neighbour(obj.module, used, folders)
                    case ast.Attribute(value=ast.Name(id="self" | "cls"), ctx=ast.Load()) if own:
                        found = None if node.attr in shared else own.definition(node.attr)
                        if not isinstance(own.definition(node.attr), griffe.Function):
                            read.add(node.attr)
                    case ast.Attribute(value=ast.Call(func=ast.Name(id="super"))) if own:
                        assert isinstance(obj.parent, griffe.Class)
                        found = own.after(obj.parent).definition(node.attr)
                if found and (is_function(found) or _is_constant(found)):
                    pending.append(found)
        for attribute in sorted(read):
            assert lineage is not None
            if not lineage.owner(attribute):
                continue
            if (key := (lineage, attribute)) not in self._writers:
                self._writers[key] = self._outside_writers(lineage, attribute)
            record |= self._writers[key]
        return record

    def _nodes(self, obj: griffe.Object) -> list[ast.AST]:
        if obj not in self._uses:
            nodes = digests.walk(syntax(obj))
            self._uses[obj] = [node for node in nodes if isinstance(node, ast.Name | ast.Attribute)]
        return self._uses[obj]

    def _neighbour(
        self, module: griffe.Module, name: str, folders: set[str]
    ) -> griffe.Object | None:
        member = module.members.get(name)
        if isinstance(member, griffe.Alias):
            is_near = member.target_path.rsplit(".", 2)[0] in folders
            if not is_near or (name[0].isupper() and not name.isupper()):  # a class
                return None
        found = self._tree.member(module, name) if member is not None else None
        return found if isinstance(found, griffe.Object) and in_vllm(found.path) else None

    def _excerpt(self, module: griffe.Module, node: ast.stmt | ast.expr) -> Excerpt:
        if node not in self._excerpts:
            text = textwrap.dedent(self._source(module, node))
            self._excerpts[node] = Excerpt(digests.digest(node), self._tree.file_of(module), text)
        return self._excerpts[node]

    def _outside_writers(self, lineage: Lineage, attribute: str) -> Record:
        index = self._tree.index
        is_rare = len(index.definers[attribute]) <= _FEW
        names = [cls.name for cls in lineage.classes]

        def may_be_ours(receiver: str) -> bool:
            word = receiver.replace("_", "").lower()
            return is_rare or (len(word) > 3 and any(n.lower().endswith(word) for n in names))

        record: Record = {}
        assignment = re.compile(rf"\.{attribute} [-+|]?= ")
        for path in index.writers[attribute]:
            if path.startswith("vllm.benchmarks."):
                continue
            text = index.texts[path]
            before = (
                text[max(found.start() - 60, 0) : found.start()]
                for found in assignment.finditer(text)
            )
            receivers = {re.split(r"\W", line)[-1] for line in before} - {"self"}
            is_annotated = f": {names[0]}" in text or f': "{names[0]}' in text
            is_likely = is_annotated or any(map(may_be_ours, receivers))
            module = self._tree.module(path) if is_likely else None
            for function in _functions(module) if module else ():
                if function.parent in lineage.classes:
                    continue
                for receiver, theirs in self._written(function, attribute):
                    is_related = theirs and (
                        theirs.classes[0] in lineage.classes or lineage.classes[0] in theirs.classes
                    )
                    if is_related or (theirs is None and may_be_ours(receiver)):
                        name = f"@{function.path.removeprefix('vllm.')}"
                        record[name] = self._excerpt(function.module, syntax(function))
                        if function not in self._calls:
                            self._calls[function] = self._callers(function)
                        record |= self._calls[function]
                        break
        return record

    def _written(
        self, function: griffe.Object, attribute: str
    ) -> Iterator[tuple[str, Lineage | None]]:
        """The name and the class of each other object on which `function` sets the attribute."""
        if f".{attribute} " not in self._source(function.module, syntax(function)):
            return
        cls = function.parent if isinstance(function.parent, griffe.Class) else None
        scope = Scope(function.module, cls, syntax(function))
        for node in ast.walk(syntax(function)):
            match node:
                case ast.Attribute(value=owner, ctx=ast.Store()) if node.attr == attribute:
                    if not (isinstance(owner, ast.Name) and owner.id == "self"):
                        value = self._inference.evaluate(owner, scope)
                        yield last_name(owner), self._inference.lineage(value)

    def _source(self, module: griffe.Module, node: ast.stmt | ast.expr) -> str:
        if module.path not in self._lines:
            self._lines[module.path] = self._tree.index.texts.get(module.path, "").split("\n")
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        return "\n".join(self._lines[module.path][first : (node.end_lineno or first) + 1])

    def _callers(self, writer: griffe.Object) -> Record:
        """Record the callers of a function that sets an attribute, since they decide when.

        A method's callers are unknown.
        """
        record: Record = {}
        call, home = f"{writer.name}(", short_name(writer.module.path)
        spellings = writer.name, f"{home}.{writer.name}"
        for path, text in self._tree.index.texts.items() if writer.parent is writer.module else ():
            is_likely = call in text and (home in text or path == writer.module.path)
            module = self._tree.module(path) if is_likely else None
            for function in _functions(module) if module else ():
                if call not in self._source(function.module, syntax(function)):
                    continue
                for node in ast.walk(syntax(function)):
                    if isinstance(node, ast.Call) and ast.unparse(node.func) in spellings:
                        name = f"@{function.path.removeprefix('vllm.')}>{writer.name}"
                        record[name] = self._excerpt(function.module, node)
        return record
