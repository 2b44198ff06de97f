"""Whether a call fits a signature, and whether an override can stand in for its base."""

import ast
from dataclasses import dataclass, field

import griffe
from griffe import ParameterKind as Kind

from vllm_plugin.upstream.lineage import Lineage
from vllm_plugin.upstream.tree import decorators, last_name, syntax


@dataclass
class Signature:
    positional: list[str] = field(default_factory=list)
    keywords: list[str] = field(default_factory=list)  # all that can be passed by name
    required: set[str] = field(default_factory=set)
    more_positional: bool = False
    more_keywords: bool = False

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(self.positional + self.keywords))

    def __str__(self) -> str:
        parts = [name if name in self.required else f"{name}=..." for name in self.names]
        if self.more_positional or len(parts) > len(self.positional):
            parts.insert(len(self.positional), "*args" if self.more_positional else "*")
        return f"({', '.join(parts + ['**kwargs'] * self.more_keywords)})"


def of_function(function: griffe.Function, *, bound: bool) -> Signature:
    signature = Signature()
    for index, parameter in enumerate(function.parameters):
        if parameter.kind is Kind.var_positional:
            signature.more_positional = True
        elif parameter.kind is Kind.var_keyword:
            signature.more_keywords = True
        elif index or not bound:
            if parameter.kind is not Kind.keyword_only:
                signature.positional.append(parameter.name)
            if parameter.kind is not Kind.positional_only:
                signature.keywords.append(parameter.name)
            if parameter.required:
                signature.required.add(parameter.name)
    return signature


def _has_fields(cls: griffe.Class) -> bool:
    is_tuple = any(last_name(base) == "NamedTuple" for base in syntax(cls).bases)
    return is_tuple or bool(decorators(cls) & {"dataclass", "config"})  # `config` is vLLM's own


def of_constructor(lineage: Lineage) -> Signature | None:
    for cls in lineage.classes:
        if isinstance(init := cls.members.get("__init__"), griffe.Function):
            return of_function(init, bound=True)
        if _has_fields(cls):
            return None if lineage.is_open else _of_fields(lineage)
    return None


def _of_fields(lineage: Lineage) -> Signature:
    fields = {
        node.target.id: node.value
        for cls in reversed(lineage.classes)
        if _has_fields(cls)
        for node in syntax(cls).body
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)
        if last_name(node.annotation) not in ("ClassVar", "KW_ONLY")
    }
    signature = Signature()
    for name, default in fields.items():
        if default is None:
            signature.required.add(name)
        elif "init=False" in ast.unparse(default):
            continue
        signature.positional.append(name)
        signature.keywords.append(name)
    return signature


def call_faults(call: ast.Call, signature: Signature) -> list[str]:
    given = [argument for argument in call.args if not isinstance(argument, ast.Starred)]
    named = [keyword.arg for keyword in call.keywords if keyword.arg]
    filled = signature.positional[: len(given)]
    faults = [f"gets `{name}` twice" for name in named if name in filled]
    if len(given) > len(signature.positional) and not signature.more_positional:
        faults.append(f"takes {len(signature.positional)} positional arguments, not {len(given)}")
    if not signature.more_keywords:
        faults += [f"has no parameter `{name}`" for name in named if name not in signature.keywords]
    if len(given) == len(call.args) and len(named) == len(call.keywords):
        absent = signature.required - {*filled, *named}
        faults += [f"requires `{name}`" for name in sorted(absent)]
    return faults


def misplaced_arguments(call: ast.Call, signature: Signature) -> list[str]:
    """Variables passed by position that are named like another parameter than they land in."""
    if any(isinstance(argument, ast.Starred) for argument in call.args):
        return []
    return [
        f"receives `{argument.id}` as `{parameter}`"
        for argument, parameter in zip(call.args, signature.positional, strict=False)
        if isinstance(argument, ast.Name) and argument.id != parameter
        if argument.id in signature.names
    ]


def renamed_parameters(ours: Signature, base: Signature) -> dict[str, str]:
    """Map the base's parameter names to ours where they differ; only positional calls work then."""
    pairs = zip(base.positional, ours.positional, strict=False)
    return {new: old for new, old in pairs if new not in ours.names and old not in base.names}


def override_faults(ours: Signature, base: Signature) -> list[str]:
    renamed = renamed_parameters(ours, base)
    faults = []
    for name in base.names:
        by_position = ours.more_positional and name in base.positional
        if not (name in ours.names or name in renamed or by_position or ours.more_keywords):
            faults.append(f"does not accept `{name}`")
    is_loose = base.more_positional or base.more_keywords
    for index, name in enumerate(ours.names):
        landing = base.positional[index] if index < len(base.positional) else None
        is_displacing = name in ours.positional and landing is not None and landing != name
        if name in renamed.values():
            continue
        if name not in base.names and (is_displacing or (name in ours.required and not is_loose)):
            faults.append(f"expects `{name}`, which vLLM does not pass")
        elif is_displacing and not faults:  # after one fault, all that follow are out of place
            faults.append(f"would receive `{landing}` as `{name}`")
    return faults
