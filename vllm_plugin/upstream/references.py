"""Checks of what the plugin imports, reads, calls and patches."""

import ast
import itertools
import re
from dataclasses import replace

import griffe

from vllm_plugin.upstream import signatures, stars, strings
from vllm_plugin.upstream.findings import Survey, When
from vllm_plugin.upstream.infer import DATA, Inference, Value, takes_receiver
from vllm_plugin.upstream.presence import Presence
from vllm_plugin.upstream.scopes import Scope, absolute
from vllm_plugin.upstream.tree import decorators, in_vllm, last_name, syntax, within_depth
from vllm_plugin.upstream.untyped import Untyped
from vllm_plugin.upstream.uses import Contract, Site

_DOTTED = re.compile(r"vllm([.:]\w+)+")
_NAMES = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*")
_FLAG = re.compile(r"--([\w-]+)")
_IMPORTS_BY_NAME = {"import_module", "resolve_obj_by_qualname", "resolve_name"}


def _namespace_of(node: ast.expr) -> ast.expr | None:
    """`x` for `vars(x)` and `x.__dict__`."""
    match node:
        case ast.Call(func=ast.Name(id="vars"), args=[owner]):
            return owner
        case ast.Attribute(value=owner, attr="__dict__"):
            return owner
    return None


def _subpackage(module: griffe.Module) -> str:
    """`b` for `a.b.c`, and nothing for a module at the top of its package."""
    parts = module.path.split(".")
    return parts[1] if len(parts) + module.is_init_module > 2 else ""


def _imports_vllm(node: ast.AST) -> bool:
    if isinstance(node, ast.ImportFrom):
        return not node.level and in_vllm(node.module or "")
    return isinstance(node, ast.Import) and any(in_vllm(alias.name) for alias in node.names)


class References:
    def __init__(self, inference: Inference, contract: Contract, survey: Survey) -> None:
        self._inference = inference
        self._contract = contract
        self._survey = survey
        self._presence = Presence(inference, contract, survey)
        self._untyped = Untyped(inference, survey)
        self._handled: set[griffe.Class] = set(contract.classes)
        self._of_data: set[str] = set()
        self._importers = {""} | {
            _subpackage(site.scope.module) for node, site in contract.uses if _imports_vllm(node)
        }
        self._checked_strings: set[ast.AST] = set()
        self._computes_names: set[str] = set()  # files with a `getattr` of an unknown string
        self._star_sources: dict[griffe.Module, list[str]] = {}
        self.patched: dict[str, Site] = {}
        self.reached: set[griffe.Object] = set()  # all that it reads or calls
        self.calls: list[tuple[Value, Site]] = []

    def check(self) -> None:
        for file, uses in itertools.groupby(self._contract.uses, lambda use: use[1].file):
            with within_depth(file):
                for node, site in uses:
                    self._use(node, site)
        self._bare_names()
        for node, site in self._contract.strings:
            if node not in self._checked_strings:
                assert isinstance(node, ast.expr)
                self._string(node, site)

        lineages = self._inference.lineages
        handled = {base.path for cls in self._handled for base in lineages.of(cls).vllm_classes}
        own = (lineages.of(cls) for cls in self._contract.classes)
        ours = {name for each in own for name in replace(each, classes=each.classes[:1]).names()}
        self._untyped.record(handled, ours, self._of_data)

    def _use(self, node: ast.AST, site: Site) -> None:
        if site.fallback_for and not self._presence.lacks_any(site.file, site.fallback_for):
            site = replace(site, is_optional=True)
        match node:
            case ast.Import():
                for alias in node.names:
                    self._presence.path(alias.name, site)
            case ast.ImportFrom():
                self._import_from(node, site)
            case ast.Attribute():
                is_write = isinstance(node.ctx, ast.Store)
                self._attribute(node.value, node.attr, site, is_write=is_write)
            case ast.Assign(targets=[ast.Attribute(value=holder, attr=name)], value=value):
                self._replacement(holder, name, value, site)
            case ast.Call(
                func=ast.Name(id="setattr"), args=[holder, ast.Constant(value=str(name)), value]
            ):
                self._by_name(node, site)
                self._replacement(holder, name, value, site)
            case ast.Call():
                self._by_name(node, site)
                self._call(node, site)
            case ast.Subscript(value=namespace, slice=key) if owner := _namespace_of(namespace):
                self._named(owner, key, site, is_write=isinstance(node.ctx, ast.Store))
            case ast.Compare(left=key, comparators=[namespace]) if owner := _namespace_of(
                namespace
            ):
                self._named(owner, key, replace(site, is_optional=True))

    def _replacement(self, owner: ast.expr, name: str, value: ast.expr, site: Site) -> None:
        """Check that a function which is assigned over one of vLLM's takes the same arguments."""
        holder = self._inference.evaluate(owner, site.scope)
        old = self._inference.attribute(holder, name)
        new = self._inference.evaluate(value, site.scope)
        if not (old and new) or old.is_instance or new.is_instance or site.is_optional:
            return
        base, ours = old.obj, new.obj
        if not (isinstance(base, griffe.Function) and isinstance(ours, griffe.Function)):
            return
        # A decorator may change what a function takes.
        if not in_vllm(base.path) or decorators(ours) or "classmethod" in decorators(base):
            return
        mine, theirs = (signatures.of_function(each, bound=False) for each in (ours, base))
        if faults := signatures.override_faults(mine, theirs):
            message = f"`{ours.name}`, which replaces `{name}`, {'; '.join(faults)}"
            finding = site.finding("signature", base.path, message, f"`{name}{theirs}`")
            self._survey.report(finding, When.NEW, f"differs {message}")

    def _import_from(self, node: ast.ImportFrom, site: Site) -> None:
        tree, path = self._inference.tree, absolute(node, site.scope.module)
        for alias in node.names:
            here = replace(site, line=alias.lineno)
            self._presence.path(path if alias.name == "*" else f"{path}.{alias.name}", here)
            ours = None if in_vllm(path) or alias.name == "*" else tree.module(path)
            if ours and not tree.module(f"{path}.{alias.name}"):
                self._starred(alias.name, Scope(ours), site, alias.lineno)

    def _bare_names(self) -> None:
        for node, site in self._contract.names:
            if node.id[0].isupper():
                self._note_class(self._inference.evaluate(node, site.scope))
            self._starred(node.id, site.scope, site, node.lineno)

    def _starred(self, name: str, scope: Scope, site: Site, line: int) -> None:
        if scope.module not in self._star_sources:
            self._star_sources[scope.module] = [*stars.sources(self._inference.tree, scope.module)]
        sources = self._star_sources[scope.module]
        if any(map(in_vllm, sources)) and not stars.is_bound(self._inference.tree, name, scope):
            self._presence.starred(name, sources, replace(site, line=line))

    def _note_class(self, value: Value | None) -> None:
        if value and isinstance(value.obj, griffe.Class):
            self._handled.add(value.obj)

    def _attribute(self, node: ast.expr, name: str, site: Site, *, is_write: bool) -> None:
        if owner := self._inference.evaluate(node, site.scope):
            if owner == DATA:
                self._of_data.add(name)
            self._note_class(owner)
            self._note_class(value := self._inference.attribute(owner, name))
            if value and not is_write:
                self.reached.add(value.obj)
            if is_write and not owner.is_instance:
                self.patched.setdefault(f"{owner.obj.path}.{name}", site)
            if self._presence.member(owner, node, name, site, is_write=is_write):
                return
        if self._may_see_vllm(site):
            self._untyped.read(node, name, site)

    def _may_see_vllm(self, site: Site) -> bool:
        """Return False inside a kernel, or a subpackage that never imports vLLM."""
        marks = getattr(site.scope.function, "decorator_list", ())
        is_kernel = any(last_name(mark) == "jit" for mark in marks)
        return not is_kernel and _subpackage(site.scope.module) in self._importers

    def _named(self, owner: ast.expr, key: ast.expr, site: Site, *, is_write: bool = False) -> None:
        """Check an attribute whose name is given as a string."""
        self._checked_strings.add(key)
        names = strings.values(key, site.scope, self._inference)
        if not names and self._inference.evaluate(owner, site.scope) != DATA:
            self._computes_names.add(site.file)
        # Which of several names goes with this owner is not known.
        site = replace(site, is_optional=site.is_optional or len(names) > 1)
        for name in filter(str.isidentifier, names):
            self._attribute(owner, name, site, is_write=is_write)

    def _by_name(self, call: ast.Call, site: Site) -> None:
        """Names given as strings: `Patch("vllm.a.b", ...)`, `getattr(value, "b", None)`."""
        function = last_name(call)
        is_patch = function.lower() in ("patch", "setattr", "object")  # mock.patch.object
        arguments = call.args or [keyword.value for keyword in call.keywords]
        if arguments and (is_patch or function in _IMPORTS_BY_NAME):
            texts = strings.values(arguments[0], site.scope, self._inference)
            for path in filter(_DOTTED.fullmatch, texts):
                self._checked_strings.add(arguments[0])
                here = replace(site, line=arguments[0].lineno)
                if is_patch:
                    self.patched.setdefault(path, here)
                self._presence.path(path.replace(":", "."), here, is_patch=is_patch)
            if texts:
                return
        optional = replace(site, is_optional=True)
        match call.func, arguments:
            case _, [owner, key, *_] if is_patch:
                self._named(owner, key, site, is_write=True)
            case _, [owner, key] if function == "hasattr":
                if not self._is_read_too(owner, key, site):
                    self._named(owner, key, optional)
            case _, [owner, key, *default] if function in ("getattr", "delattr"):
                self._named(owner, key, optional if default else site)
            case ast.Attribute(value=namespace, attr="get" | "pop"), [key, *_]:
                if holder := _namespace_of(namespace):
                    self._named(holder, key, optional)
            case _, [_, *_] if function in ("attrgetter", "methodcaller", "reduce"):
                self._computes_names.add(site.file)
            case ast.Name(id="replace") | ast.Attribute(value=ast.Name(id="dataclasses")), [owner]:
                for field in (keyword.arg for keyword in call.keywords if keyword.arg):
                    self._attribute(owner, field, site, is_write=False)

    def _is_read_too(self, owner: ast.expr, key: ast.expr, site: Site) -> bool:
        """Whether a test of a name goes with a use of it, which then gets the finding."""
        self._checked_strings.add(key)
        name, text = getattr(key, "value", None), ast.unparse(owner)
        reads = (n for n in ast.walk(syntax(site.scope.module)) if isinstance(n, ast.Attribute))
        return any(read.attr == name and ast.unparse(read.value) == text for read in reads)

    def _string(self, node: ast.expr, site: Site) -> None:
        """Check a string that may be a name of vLLM's, if the baseline has one like it."""
        site = replace(site, is_optional=True)
        for text in strings.values(node, site.scope, self._inference):
            if flag := _FLAG.fullmatch(text):
                text = flag[1].replace("-", "_")
            if _DOTTED.fullmatch(text):
                self._presence.path(text.replace(":", "."), site)
            elif _NAMES.fullmatch(text) and ("_" in text or site.file in self._computes_names):
                for name in text.split(".") if self._may_see_vllm(site) else ():
                    self._untyped.mention(name, site)

    def _call(self, call: ast.Call, site: Site) -> None:
        self._called_property(call, site)
        callee = self._inference.evaluate(call.func, site.scope)
        if callee is None or callee == DATA:
            return
        self.calls.append((callee, site))
        self.reached.add(callee.obj)
        signature = None
        if isinstance(callee.obj, griffe.Function) and in_vllm(callee.obj.path):
            signature = signatures.of_function(callee.obj, bound=takes_receiver(callee))
            if callee.obj.name == "__init__":
                signature = self._inherited_constructor(call, site) or signature
        elif not callee.is_instance and (lineage := self._inference.lineage(callee)):
            init = lineage.definition("__init__")
            if lineage.vllm_classes and (init is None or in_vllm(init.path)):
                signature = signatures.of_constructor(lineage)
        if signature is None:
            return
        self._survey.uses += 1
        path, name = callee.obj.path, callee.obj.path.removeprefix(f"{callee.obj.module.path}.")
        advice = f"`{name}{signature}`"
        is_loose = self._may_be_overridden(call, site)
        fact = f"binds {name} {len(call.args)}{''.join(f',{k.arg}' for k in call.keywords)}"
        if faults := signatures.call_faults(call, signature):
            if not site.is_optional:
                finding = site.finding("signature", path, f"`{name}` {'; '.join(faults)}", advice)
                self._survey.report(finding, When.LOST if is_loose else When.ALWAYS, fact)
            return
        if is_loose:
            self._survey.facts.add(fact)
        if faults := signatures.misplaced_arguments(call, signature):
            message = f"`{name}` {'; '.join(faults)}"
            finding = site.finding("signature", path, message, advice)
            self._survey.report(finding, When.NEW, f"misplaced {name} {faults[0]}")

    def _called_property(self, call: ast.Call, site: Site) -> None:
        """Report a call of what has become a property. One may always have held a function."""
        if not isinstance(call.func, ast.Attribute) or site.is_optional:
            return
        lineage = self._inference.lineage(self._inference.evaluate(call.func.value, site.scope))
        member = lineage.definition(call.func.attr) if lineage else None
        if member and in_vllm(member.path) and decorators(member) & {"property", "cached_property"}:
            message = f"`{member.name}` is called here, and is a property in vLLM"
            finding = site.finding("signature", member.path, message, None)
            self._survey.report(finding, When.NEW, f"called property {member.name}")

    def _may_be_overridden(self, call: ast.Call, site: Site) -> bool:
        """Whether the method that runs may be a subclass's, with parameters of its own."""
        if not isinstance(method := call.func, ast.Attribute):
            return False
        owner = self._inference.evaluate(method.value, site.scope)
        if owner is None or not owner.is_instance:
            return False
        return self._presence.may_be_subclass(owner, method.value, method.attr, site)

    def _inherited_constructor(self, call: ast.Call, site: Site) -> signatures.Signature | None:
        """Return the signature that `super().__init__` calls.

        A dataclass that precedes the written `__init__` has a generated one of its own.
        """
        owner = self._inference.evaluate(getattr(call.func, "value", None), site.scope)
        lineage = self._inference.lineage(owner) if owner and owner.receiver else None
        return signatures.of_constructor(lineage) if lineage else None
