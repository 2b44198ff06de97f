"""Checks of what the plugin imports, reads, calls and patches."""

import ast
import re
from dataclasses import replace

import griffe

from vllm_plugin.upstream import signatures
from vllm_plugin.upstream.findings import Survey, When
from vllm_plugin.upstream.infer import Inference, Value, takes_receiver
from vllm_plugin.upstream.presence import Presence
from vllm_plugin.upstream.scopes import absolute
from vllm_plugin.upstream.tree import is_host, last_name
from vllm_plugin.upstream.uses import Contract, Site

_DOTTED = re.compile(r"vllm([.:]\w+)+")
_IMPORTS_BY_NAME = {"import_module", "resolve_obj_by_qualname"}


class References:
    def __init__(self, inference: Inference, contract: Contract, survey: Survey) -> None:
        self._inference = inference
        self._contract = contract
        self._survey = survey
        self._presence = Presence(inference, contract, survey)
        self.patched: set[str] = set()
        self.calls: list[tuple[Value, Site]] = []

    def check(self) -> None:
        for node, site in self._contract.uses:
            if site.fallback_for and not self._presence.lacks_any(site.file, site.fallback_for):
                site = replace(site, is_optional=True)
            match node:
                case ast.Import():
                    for alias in node.names:
                        self._presence.path(alias.name, site)
                case ast.ImportFrom():
                    module = absolute(node, site.scope.module)
                    for alias in node.names:
                        path = module if alias.name == "*" else f"{module}.{alias.name}"
                        self._presence.path(path, replace(site, line=alias.lineno))
                case ast.Attribute():
                    is_write = isinstance(node.ctx, ast.Store)
                    self._attribute(node.value, node.attr, site, is_write=is_write)
                case ast.Call():
                    self._by_name(node, site)
                    self._call(node, site)

    def _attribute(self, node: ast.expr, name: str, site: Site, *, is_write: bool) -> None:
        if owner := self._inference.evaluate(node, site.scope):
            if is_write and not owner.is_instance:
                self.patched.add(f"{owner.obj.path}.{name}")
            self._presence.member(owner, node, name, site, is_write=is_write)

    def _by_name(self, call: ast.Call, site: Site) -> None:
        """Names given as strings: `Patch("vllm.a.b", ...)`, `setattr(module, "b", ...)`."""
        function = last_name(call)
        is_patch = function.lower() in ("patch", "setattr", "object")  # mock.patch.object
        match call.args or [keyword.value for keyword in call.keywords]:
            case [ast.Constant(value=str(path)) as first, *_] if _DOTTED.fullmatch(path):
                if is_patch:
                    self.patched.add(path)
                if is_patch or function in _IMPORTS_BY_NAME:
                    at_name = replace(site, line=first.lineno)
                    self._presence.path(path.replace(":", "."), at_name, is_patch=is_patch)
            case [owner, ast.Constant(value=str(name)), *default]:
                if is_patch:
                    self._attribute(owner, name, site, is_write=True)
                elif function == "getattr":
                    site = replace(site, is_optional=site.is_optional or bool(default))
                    self._attribute(owner, name, site, is_write=False)

    def _call(self, call: ast.Call, site: Site) -> None:
        callee = self._inference.evaluate(call.func, site.scope)
        if callee is None:
            return
        self.calls.append((callee, site))
        signature = None
        if isinstance(callee.obj, griffe.Function) and is_host(callee.obj.path):
            signature = signatures.of_function(callee.obj, bound=takes_receiver(callee))
            if callee.obj.name == "__init__" and (receiver := callee.receiver):
                signature = self._inherited_constructor(callee, receiver, site) or signature
        elif not callee.is_instance and (lineage := self._inference.lineage(callee)):
            init = lineage.definition("__init__")
            if lineage.host_classes and (init is None or is_host(init.path)):
                signature = signatures.of_constructor(lineage)
        if signature is None:
            return
        self._survey.uses += 1
        path, name = callee.obj.path, callee.obj.path.removeprefix(f"{callee.obj.module.path}.")
        advice = f"`{name}{signature}`"
        if faults := signatures.call_faults(call, signature):
            if not site.is_optional:
                message = f"`{name}` {'; '.join(faults)}"
                self._survey.report(site.finding("signature", path, message, advice))
        elif faults := signatures.misplaced_arguments(call, signature):
            message = f"`{name}` {'; '.join(faults)}"
            finding = site.finding("signature", path, message, advice)
            self._survey.report(finding, When.NEW, f"misplaced {name} {faults[0]}")

    def _inherited_constructor(
        self, callee: Value, receiver: griffe.Class, site: Site
    ) -> signatures.Signature | None:
        """A dataclass between here and the written `__init__` has one of its own."""
        if not callee.is_instance or site.scope.cls is not receiver:
            return None
        return signatures.of_constructor(self._inference.lineages.of(receiver).after(receiver))
