"""Names that a plugin puts on vLLM's objects itself."""

import ast

from vllm_plugin.upstream import strings
from vllm_plugin.upstream.infer import Inference
from vllm_plugin.upstream.tree import last_name, syntax
from vllm_plugin.upstream.uses import Contract

_SETTERS = {"setattr", "__setattr__", "register_buffer", "register_parameter", "add_module"}
_NAMESPACES = {"__dict__", "vars", "modules", "environment_variables"}  # the last is vllm.envs's


def added_names(contract: Contract, inference: Inference) -> set[str]:
    """Collect the attributes that the plugin sets, and the modules it puts in `sys.modules`."""
    names = set()
    for node, site in contract.uses:
        keys: list[ast.expr | None] = []
        match node:
            case ast.Attribute(value=owner, attr=name, ctx=ast.Store()):
                # Outside a class, `self` is that of a function which is patched into one.
                if site.scope.cls is None or ast.unparse(owner) != "self":
                    names.add(name)
            case ast.Subscript(value=owner, ctx=ast.Store()) if last_name(owner) in _NAMESPACES:
                keys = [node.slice]
            case ast.Call(args=arguments) if last_name(node) in _SETTERS:
                keys = [*arguments[:-1][:2]]
            case ast.Call(func=ast.Attribute(value=owner, attr="update" | "setdefault")):
                if last_name(owner) in _NAMESPACES:
                    names.update(keyword.arg for keyword in node.keywords if keyword.arg)
                    for given in node.args[:1]:
                        table = inference.tree.member(site.scope.module, last_name(given) or "-")
                        if table is not None and not isinstance(table, str):
                            given = getattr(syntax(table), "value", given)
                        keys = given.keys if isinstance(given, ast.Dict) else [given]
        for key in filter(None, keys):
            names.update(strings.values(key, site.scope, inference))
    return names
