"""Whether vLLM has a name that the plugin uses, and what to say if it does not."""

import ast
from dataclasses import replace

import griffe

from vllm_plugin.upstream import guards, hints
from vllm_plugin.upstream.findings import Survey, When
from vllm_plugin.upstream.infer import Inference, Value
from vllm_plugin.upstream.lineage import Lineage
from vllm_plugin.upstream.tree import is_host
from vllm_plugin.upstream.uses import Contract, Site


def report_deprecation(obj: griffe.Object | None, site: Site, survey: Survey) -> None:
    if obj and is_host(obj.path) and (notice := hints.deprecation(obj)) is not None:
        name = obj.path.removeprefix(f"{obj.module.path}.")
        message = f"`{name}` is deprecated"
        finding = site.finding("deprecated", obj.path, message, notice or None, is_break=False)
        survey.report(finding, When.NEW, f"deprecated {name}")


class Presence:
    def __init__(self, inference: Inference, contract: Contract, survey: Survey) -> None:
        self._inference = inference
        self._tree = inference.tree
        self._survey = survey
        self._plugin_lineages = [inference.lineages.of(cls) for cls in contract.classes]
        self._definitions = hints.Definitions(self._tree.host.package)
        self._absences: list[Site] = []
        self._attached = {
            node.attr
            for node, _ in contract.uses
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if ast.unparse(node.value) != "self"
        }

    def lacks_any(self, file: str, lines: range) -> bool:
        return any(site.file == file and site.line in lines for site in self._absences)

    def path(self, path: str, site: Site, *, is_patch: bool = False) -> None:
        if not is_host(path) or "." not in path:
            return
        owner_path, _, name = path.rpartition(".")
        owner = self._tree.lookup(owner_path)
        if isinstance(owner, griffe.Class):
            self.member(Value(owner), None, name, site, is_write=False)
        elif owner is None or isinstance(owner, griffe.Module):
            self._in_module(owner, path, site, kind="patch" if is_patch else None)

    def member(
        self, owner: Value, node: ast.expr | None, name: str, site: Site, *, is_write: bool
    ) -> None:
        if isinstance(owner.obj, griffe.Module) and is_host(owner.obj.path):
            path = f"{owner.obj.path}.{name}"
            self._in_module(owner.obj, path, site, kind="patch" if is_write else None, new=is_write)
        elif (lineage := self._inference.lineage(owner)) and lineage.host_classes:
            self._in_class(owner, lineage, node, name, site, is_write)

    def _in_module(
        self,
        module: griffe.Module | None,
        path: str,
        site: Site,
        *,
        kind: str | None,
        new: bool = False,
    ) -> None:
        """`new` is for an assignment, which may be meant to add the name."""
        self._survey.uses += 1
        name = path.rpartition(".")[2]
        found = self._tree.member(module, name) if module else None
        if found or (module and self._tree.binds_unseen(module, name)) or _is_built(path):
            if site.is_optional or new:
                self._survey.facts.add(f"has {path}")
            report_deprecation(None if isinstance(found, str) else found, site, self._survey)
            return
        self._absences.append(site)
        home = self._definitions.new_home(path)
        advice = f"`{home}`" if home else hints.similar(name, module.members if module else ())
        message = f"`{path}` has moved" if home else f"`{path}` does not exist"
        if kind:
            message += ", so patching it has no effect" if new else ", and cannot be patched"
        finding = site.finding(kind or ("moved" if home else "removed"), path, message, advice)
        self._survey.report(
            finding, When.LOST if site.is_optional or new else When.ALWAYS, f"has {path}"
        )
        if new and not site.is_optional:
            self._survey.report(replace(finding, is_break=False))

    def _in_class(
        self,
        owner: Value,
        lineage: Lineage,
        node: ast.expr | None,
        name: str,
        site: Site,
        is_write: bool,
    ) -> None:
        definer = lineage.owner(name)
        if definer and not is_host(definer.path):
            return
        self._survey.uses += 1
        host_class = lineage.host_classes[0]
        fact = f"has {host_class.name}.{name}"
        # Where absence proves nothing, only a baseline that had the name makes it a finding.
        is_sure = not (
            is_write
            or site.is_optional
            or lineage.is_open
            or name in self._attached
            or self._may_be_subclass(owner, node, name, site)
        )
        if definer:
            if not is_sure:
                self._survey.facts.add(fact)
            report_deprecation(lineage.definition(name), site, self._survey)
        elif not lineage.has_from_python(name):
            self._absences.append(site)
            kind = "patch" if is_write and not owner.is_instance else "removed"
            message = f"`{host_class.name}` has no `{name}`"
            message += ", so setting it has no effect" * is_write
            advice = hints.similar(name, lineage.names())
            finding = site.finding(kind, f"{host_class.path}.{name}", message, advice)
            self._survey.report(finding, When.ALWAYS if is_sure else When.LOST, fact)

    def _may_be_subclass(self, owner: Value, node: ast.expr | None, name: str, site: Site) -> bool:
        if owner.receiver or node is None:
            return False
        if any(
            owner.obj in ours.classes[1:] and _adds(ours, name) for ours in self._plugin_lineages
        ):
            return True
        function = site.scope.function
        return function is not None and ast.unparse(node) in guards.narrowed(function)


def _adds(lineage: Lineage, name: str) -> bool:
    definer = lineage.owner(name)
    return definer is not None and not is_host(definer.path)


def _is_built(path: str) -> bool:
    """Extension modules and the version file, which a checkout and the cache do not hold."""
    module = path.split(".")[1]
    return module == "_version" or module.endswith("_C") or module.startswith("_C")
