"""Checks of the plugin's subclasses of vLLM's classes."""

import ast
from dataclasses import replace

import griffe

from vllm_plugin.upstream import hints, signatures
from vllm_plugin.upstream.findings import Survey, When
from vllm_plugin.upstream.lineage import Lineage
from vllm_plugin.upstream.presence import report_deprecation
from vllm_plugin.upstream.tree import FunctionNode, Tree, decorators, in_vllm, syntax
from vllm_plugin.upstream.uses import Site


def _signature(method: griffe.Function) -> signatures.Signature:
    return signatures.of_function(method, bound="staticmethod" not in decorators(method))


def _is_abstract(member: griffe.Object | None) -> bool:
    return member is not None and "abstractmethod" in decorators(member)


def check_overrides(
    lineage: Lineage, site: Site, survey: Survey, tree: Tree, *, is_built_by_us: bool
) -> None:
    cls = lineage.classes[0]
    vllm_bases = Lineage(tuple(lineage.vllm_classes), lineage.foreign)
    for name, ours in cls.members.items():
        # griffe also lists what `__init__` assigns, which overrides nothing.
        if not isinstance(ours, griffe.Object) or syntax(ours) not in syntax(cls).body:
            continue
        if isinstance(syntax(ours), ast.AnnAssign) and syntax(ours).value is None:
            continue
        here = replace(site, line=syntax(ours).lineno)
        fact = f"overrides {cls.name} {name}"
        if vllm_bases.owner(name):
            survey.uses += 1
            if not name.startswith("__"):
                survey.facts.add(fact)
            if (base := vllm_bases.definition(name)) and not (
                name == "__init__" and is_built_by_us
            ):
                report_deprecation(base, here, survey)
                _compare(ours, base, here, survey)
        else:
            base_class = vllm_bases.classes[0]
            message = f"`{cls.name}.{name}` no longer overrides anything in `{base_class.name}`"
            advice = hints.platform_hook(tree, name)
            advice = advice or hints.similar(name, vllm_bases.names() - cls.members.keys())
            finding = here.finding("override", f"{base_class.path}.{name}", message, advice)
            survey.report(finding, When.LOST, fact)


def _compare(ours: griffe.Object, base: griffe.Object, site: Site, survey: Survey) -> None:
    name = ours.path.removeprefix(f"{ours.module.path}.")
    if not (isinstance(ours, griffe.Function) and isinstance(base, griffe.Function)):
        are_defs = all(isinstance(syntax(member), FunctionNode) for member in (ours, base))
        if are_defs and ours.kind is not base.kind:
            message = f"`{name}` is a {'method' if base.is_function else 'property'} in vLLM"
            survey.report(site.finding("signature", base.path, message, None))
        return
    if type(syntax(ours)) is not type(syntax(base)):
        is_async = isinstance(syntax(base), ast.AsyncFunctionDef)
        message = f"`{name}` is {'' if is_async else 'not '}async in vLLM"
        finding = site.finding("signature", base.path, message, None)
        survey.report(finding, When.NEW, f"differs {message}")
    mine, theirs = _signature(ours), _signature(base)
    advice = f"`{base.name}{theirs}`"
    if (faults := signatures.override_faults(mine, theirs)) and not site.is_optional:
        finding = site.finding("signature", base.path, f"`{name}` {'; '.join(faults)}", advice)
        when = When.UNPROVEN  # a plugin may have replaced the method's callers as well
        if base.name in ("__init__", "__new__"):
            # A subclass's constructor may differ on purpose, unless the base only declares one.
            when = When.ALWAYS if _is_abstract(base) else When.NEW
        survey.report(finding, when, f"differs {finding.message}")
    for new, old in signatures.renamed_parameters(mine, theirs).items():
        message = f"`{name}` takes `{old}` where vLLM has `{new}`"
        finding = site.finding("signature", base.path, message, advice, is_break=False)
        survey.report(finding, When.NEW, f"renamed {name} {new}")


def check_abstract_methods(lineage: Lineage, site: Site, survey: Survey) -> None:
    """Report the abstract methods left in a leaf class of the plugin's, which must be complete."""
    cls = lineage.classes[0]
    members = [lineage.definition(name) for name in sorted(lineage.names())]
    abstract = [member for member in members if member and _is_abstract(member)]
    if not all(in_vllm(member.path) for member in abstract):
        return
    for member in abstract:
        message = f"`{cls.name}` does not implement the abstract `{member.name}`"
        parameters = _signature(member) if isinstance(member, griffe.Function) else ""
        finding = site.finding("abstract", member.path, message, f"`{member.name}{parameters}`")
        # Python refuses to instantiate only an ABC, and a class of static methods never is.
        is_static = decorators(member) & {"staticmethod", "classmethod"}
        when = When.UNPROVEN if "ABC" in lineage.foreign and not is_static else When.NEW
        survey.report(finding, when, f"abstract {cls.name}.{member.name}")
