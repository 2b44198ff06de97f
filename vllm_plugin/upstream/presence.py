"""Whether vLLM has a name that the plugin uses, and what to say if it does not."""

import ast
from dataclasses import replace

import griffe

from vllm_plugin.upstream import guards, hints, stars
from vllm_plugin.upstream.additions import added_names
from vllm_plugin.upstream.findings import Survey, When
from vllm_plugin.upstream.infer import Inference, Value
from vllm_plugin.upstream.lineage import Lineage
from vllm_plugin.upstream.tree import decorators, in_vllm, last_name, syntax
from vllm_plugin.upstream.uses import Contract, Site


def report_deprecation(obj: griffe.Object | None, site: Site, survey: Survey) -> None:
    if obj and in_vllm(obj.path) and (notice := hints.deprecation(obj)) is not None:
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
        self._absences: list[Site] = []
        self.added = added_names(contract, inference)

    def lacks_any(self, file: str, lines: range) -> bool:
        return any(site.file == file and site.line in lines for site in self._absences)

    def _note(self, fact: str, site: Site) -> None:
        if not site.is_dormant:
            self._survey.facts.add(fact)

    def path(self, path: str, site: Site, *, is_patch: bool = False) -> None:
        if not in_vllm(path):
            return
        owner_path, _, name = path.rpartition(".")
        if not owner_path:
            self._survey.uses += 1
            return
        owner = self._tree.lookup(owner_path)
        if isinstance(owner, griffe.Class):
            self.member(Value(owner), None, name, site, is_write=False)
        elif owner is None or isinstance(owner, griffe.Module):
            self._in_module(owner, path, site, kind="patch" if is_patch else None)

    def member(
        self, owner: Value, node: ast.expr | None, name: str, site: Site, *, is_write: bool
    ) -> bool:
        """Returns whether the owner's type settles what the name is."""
        if isinstance(owner.obj, griffe.Module) and in_vllm(owner.obj.path):
            path = f"{owner.obj.path}.{name}"
            self._in_module(owner.obj, path, site, kind="patch" if is_write else None, new=is_write)
        elif lineage := self._inference.lineage(owner):
            if lineage.vllm_classes:
                return self._in_class(owner, lineage, node, name, site, is_write)
            is_protocol = "Protocol" in lineage.foreign  # which may describe a class of vLLM's
            return lineage.owner(name) is not None and not is_protocol
        # A decorator may have made a function an object of any class.
        return not (in_vllm(owner.obj.path) and decorators(owner.obj))

    def starred(self, name: str, sources: list[str], site: Site) -> None:
        """Check a name that only a star import of one of `sources` can have bound."""
        modules = {path: self._tree.module(path) for path in sources}
        vllm_paths = [path for path in sources if in_vllm(path)]
        for path, module in modules.items():
            if module is None:
                continue
            if not in_vllm(path):
                if name in module.members or self._tree.binds_unseen(module, name):
                    return
            elif stars.exports(self._tree, module, name):
                self._note(f"has * {name}", site)
                self._in_module(module, f"{path}.{name}", site, kind=None)
                return
        self._absences.append(site)
        path = f"{vllm_paths[0]}.{name}"
        kind, advice = self._advice(modules[vllm_paths[0]], path)
        message = f"`{name}` is not among the names of `from {' or '.join(vllm_paths)} import *`"
        is_sure = all(modules.values()) and not site.is_optional and name not in self.added
        when = When.UNPROVEN if is_sure else site.when_lost
        fact = f"{'lacks' if is_sure else 'has'} * {name}"
        self._survey.report(site.finding(kind, path, message, advice), when, fact)

    def _advice(self, module: griffe.Module | None, path: str) -> tuple[str, str | None]:
        """The kind of finding for a name that a module lacks, and the likely replacement."""
        name = path.rpartition(".")[2]
        home = hints.new_home(self._tree, path)
        if hook := hints.platform_hook(self._tree, name, home):
            return "moved", hook
        if home:
            return "moved", f"`{home}`"
        return "removed", hints.similar(name, module.members if module else ())

    def _in_module(
        self,
        module: griffe.Module | None,
        path: str,
        site: Site,
        *,
        kind: str | None,
        new: bool = False,
    ) -> None:
        """Check that a module has a name. `new` marks an assignment, which may mean to add it."""
        self._survey.uses += 1
        owner_path, _, name = path.rpartition(".")
        fact = f"has {owner_path} {name}"
        is_added = not self.added.isdisjoint((name, path, owner_path))
        is_sure = not (site.is_optional or new or is_added)
        found = self._tree.member(module, name) if module else None
        is_there = found or (module and self._tree.binds_unseen(module, name)) or _is_built(path)
        is_unbound = bool(module and not site.is_typing and guards.is_only_for_typing(module, name))
        if is_there and (not is_unbound or self._tree.module(path)):
            if kind or site.is_typing or not is_sure:
                self._note(fact, site)
            report_deprecation(None if isinstance(found, str) else found, site, self._survey)
            return
        self._absences.append(site)
        fate, advice = self._advice(module, path)
        message = f"`{path}` has moved" if fate == "moved" else f"`{path}` does not exist"
        if is_unbound:
            message = f"`{path}` exists only under TYPE_CHECKING"
        if kind:
            message += ", so patching it has no effect" if new else ", and cannot be patched"
        finding = site.finding(kind or fate, path, message, advice)
        self._survey.report(finding, site.when_lost, fact)
        if is_sure:
            self._survey.report(finding)
        elif new and not site.is_optional:
            self._survey.report(replace(finding, is_break=False))

    def _in_class(
        self,
        owner: Value,
        lineage: Lineage,
        node: ast.expr | None,
        name: str,
        site: Site,
        is_write: bool,
    ) -> bool:
        vllm_bases = Lineage(tuple(lineage.vllm_classes), lineage.foreign)
        is_ours = _adds(lineage, name)
        if is_ours and _is_override(lineage.definition(name)):
            return True
        vllm_class = vllm_bases.classes[0]
        fact = f"has {vllm_class.name} {name}"
        if vllm_bases.owner(name):
            self._survey.uses += 1
            self._note(fact, site)
            report_deprecation(lineage.definition(name), site, self._survey)
            return True
        if lineage.has_from_python(name):
            return True

        kind = "patch" if is_write and not owner.is_instance else "removed"
        message = f"`{vllm_class.name}` has no `{name}`"
        message += ", so setting it has no effect" * is_write
        advice = hints.platform_hook(self._tree, name) or hints.similar(name, vllm_bases.names())
        symbol = f"{vllm_class.path}.{name}"
        finding = site.finding(kind, symbol, message, advice, is_break=not is_ours)
        self._survey.report(finding, site.when_lost, fact)
        if is_ours:  # It is there for the plugin, but vLLM no longer sets or reads it.
            return True
        self._survey.uses += 1
        self._absences.append(site)
        # Where absence proves nothing, only a baseline that had the name makes it a finding.
        if is_write or site.is_optional or lineage.is_open or name in self.added:
            return False
        if self.may_be_subclass(owner, node, name, site):
            return False
        # An annotation may be wrong, which a baseline that is known to work shows.
        when = When.UNPROVEN if _is_annotated(owner, node) else When.ALWAYS
        self._survey.report(finding, when, f"lacks {vllm_class.name} {name}")
        return True

    def may_be_subclass(self, owner: Value, node: ast.expr | None, name: str, site: Site) -> bool:
        """Whether the value may be of a narrower class than is known, which has its own `name`."""
        if owner.receiver or node is None or not isinstance(owner.obj, griffe.Class):
            return False
        if any(
            owner.obj in ours.classes[1:] and _adds(ours, name) for ours in self._plugin_lineages
        ):
            return True
        if _is_annotated(owner, node):
            index = self._tree.index
            if index.subclass_defines(owner.obj.path, name):
                return True
            if any(last_name(base) == "Protocol" for base in syntax(owner.obj).bases):
                in_plugin = any(_adds(ours, name) for ours in self._plugin_lineages)
                return in_plugin or bool(index.definers[name] - {owner.obj.path})
        function = site.scope.function
        return function is not None and ast.unparse(node) in guards.narrowed(function)


def _is_annotated(owner: Value, node: ast.expr | None) -> bool:
    """Whether it is an instance whose class is only declared, unlike that of `self`."""
    is_self = isinstance(node, ast.Name) and node.id == "self"
    return owner.is_instance and not owner.receiver and not is_self


def _is_override(member: griffe.Object | None) -> bool:
    """Whether a class's body defines it, so that the check of overrides covers it."""
    if member is None or member.parent is None or in_vllm(member.path):
        return False
    node = syntax(member)
    is_declared_only = isinstance(node, ast.AnnAssign) and node.value is None
    return node in syntax(member.parent).body and not is_declared_only


def _adds(lineage: Lineage, name: str) -> bool:
    definer = lineage.owner(name)
    return definer is not None and not in_vllm(definer.path)


def _is_built(path: str) -> bool:
    """Recognise extensions and the version file, which a checkout and the cache do not hold."""
    module = path.split(".")[1]
    return module == "_version" or module.endswith("_C") or module.startswith("_C")
