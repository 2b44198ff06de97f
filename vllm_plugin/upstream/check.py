"""Running every check of one plugin against one vLLM."""

import ast
import gc
from collections.abc import Iterator

import griffe

from vllm_plugin.upstream import bypasses, overrides, scopes
from vllm_plugin.upstream.compiled import BUILT_IN_FORWARDS, CompiledCalls, Route
from vllm_plugin.upstream.findings import InputError, Survey
from vllm_plugin.upstream.infer import Inference, Value
from vllm_plugin.upstream.lineage import Lineage
from vllm_plugin.upstream.meaning import Meaning
from vllm_plugin.upstream.plugins import Plugin
from vllm_plugin.upstream.references import References
from vllm_plugin.upstream.sources import VllmSource
from vllm_plugin.upstream.tree import Tree, last_name, within_depth
from vllm_plugin.upstream.uses import Contract, Site


def survey(plugin: Plugin, vllm: VllmSource) -> Survey:
    # Syntax trees are millions of objects that all stay alive, and the collector would go over
    # them again and again.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with within_depth(f"{plugin.name} against {vllm}"):
            return _survey(Inference(Tree(plugin, vllm)))
    finally:
        scopes.forget()
        if was_collecting:
            gc.enable()


def _survey(inference: Inference) -> Survey:
    tree = inference.tree
    result = Survey(is_strict=tree.plugin.is_ours)
    contract = Contract(inference)
    references = References(inference, contract, result)
    references.check()

    called = {callee.obj for callee, _ in references.calls}
    lineages = {cls: inference.lineages.of(cls) for cls in contract.classes}
    extended = {base for lineage in lineages.values() for base in lineage.classes[1:]}
    routes = [Route(callee, site, int(site.is_optional)) for callee, site in references.calls]
    for cls, site in contract.classes.items():
        if not lineages[cls].vllm_classes:
            continue
        overrides.check_overrides(lineages[cls], site, result, tree, is_built_by_us=cls in called)
        if cls not in extended:
            overrides.check_abstract_methods(lineages[cls], site, result)
            routes += _inherited_methods(lineages[cls], site)
    CompiledCalls(inference, set(references.patched), _defined_ops(contract)).check(routes, result)
    bypassed = [
        *bypasses.overridden(inference, contract),
        *bypasses.patched(inference, references.patched, references.reached),
        *bypasses.declared(inference, contract),
    ]
    Meaning(inference, bypassed, result)
    if not result.uses:
        raise InputError(
            f"found no use of vLLM in {tree.plugin.name}, so nothing was checked. "
            "Pass the folder or file that imports vLLM"
        )
    return result


def _inherited_methods(lineage: Lineage, site: Site) -> Iterator[Route]:
    """Yield a route to each of a class's methods.

    vLLM may call any public one. A private one is only as certain as its callers.
    """
    for name in sorted(lineage.names()):
        method = lineage.definition(name)
        if isinstance(method, griffe.Function) and not BUILT_IN_FORWARDS.fullmatch(name):
            is_public = not name.startswith("_") or name.endswith("__")
            yield Route(Value(method, True, lineage.classes[0]), site, 0 if is_public else 1)


def _defined_ops(contract: Contract) -> set[str]:
    """The ops that the plugin registers itself, by `library.define("name(...) -> ...")`."""
    names = set()
    for node, _ in contract.uses:
        match node:
            case ast.Call(args=[ast.Constant(value=str(schema)), *_]):
                if last_name(node) in ("define", "custom_op"):
                    names.add(schema.partition("(")[0].rpartition("::")[2])
    return names
