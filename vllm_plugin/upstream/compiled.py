"""Calls of vLLM's compiled ops that the plugin reaches through code that it extends or calls."""

import ast
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import griffe

from vllm_plugin.upstream.findings import Survey, When
from vllm_plugin.upstream.guards import leaves
from vllm_plugin.upstream.infer import Inference, Value
from vllm_plugin.upstream.scopes import Scope
from vllm_plugin.upstream.tree import FunctionNode, in_vllm, last_name, syntax
from vllm_plugin.upstream.uses import Site

# Methods that vLLM's layers dispatch to on its built-in platforms alone.
BUILT_IN_FORWARDS = re.compile(r"forward_(cuda|hip|xpu|cpu|tpu)")
_PLATFORM_TEST = re.compile(r"is_(cuda|cuda_alike|rocm|xpu|cpu|tpu)")
# Behind conditions lies most of vLLM. Behind more than this, a call says little about the plugin.
_MOST_CONDITIONS = 2
_CALL_NOTHING = ast.Name, ast.Constant, ast.arguments, ast.expr_context, ast.operator, ast.cmpop


@dataclass(frozen=True)
class Route:
    """A call chain from the plugin to a function of vLLM's."""

    callee: Value
    site: Site
    conditions: int  # how many of the calls on the way are not always made
    through: tuple[str, ...] = ()

    @property
    def is_certain(self) -> bool:
        return not self.conditions


def _refuses_other_platforms(node: ast.If) -> bool:
    """Recognise `if is_cuda(): ... elif is_xpu(): ... else: raise`, which no plugin can pass."""
    if not _PLATFORM_TEST.fullmatch(last_name(node.test)):
        return False
    match node.orelse:
        case [ast.If() as next_case]:
            return _refuses_other_platforms(next_case)
        case [*_, ast.Raise()]:
            return True
    return False


def _calls(node: ast.AST, is_certain: bool) -> Iterator[tuple[ast.expr, bool]]:
    """All that is called under `node`, and whether running `node` always calls it."""
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return
    if isinstance(node, ast.Call):
        yield node.func, is_certain
    elif isinstance(node, ast.IfExp):  # `kind = A if fast else B`, to be called later
        yield from (
            (side, False) for side in (node.body, node.orelse) if isinstance(side, ast.Name)
        )
    always: list[ast.AST] | None = None  # all of its children
    match node:
        case ast.If() if _refuses_other_platforms(node):
            for statement in node.body + node.orelse:
                yield from _calls(statement, is_certain)
            return
        case ast.If(test=first) | ast.IfExp(test=first) | ast.BoolOp(values=[first, *_]):
            always = [first]
        case ast.Try(handlers=[_, *_]) | ast.Match() | ast.While() | ast.Lambda():
            always = []
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _CALL_NOTHING):
            continue
        runs = (always is None or child in always) and not isinstance(child, FunctionNode)
        yield from _calls(child, is_certain and runs)
        if isinstance(child, ast.If) and (_may_return(child.body) or _may_return(child.orelse)):
            is_certain = False


def _may_return(body: list[ast.stmt]) -> bool:
    nested = (inner for inner in body if isinstance(inner, ast.If))
    returns = leaves(body) and not isinstance(body[-1], ast.Raise)
    return returns or any(_may_return(inner.body) or _may_return(inner.orelse) for inner in nested)


def _compiled_op(called: ast.expr) -> str | None:
    match called:
        case ast.Attribute(value=ast.Attribute(value=ast.Attribute(attr="ops"), attr=library)):
            if re.fullmatch(r"_C(_\w+)?|_\w+_C", library):
                return f"torch.ops.{library}.{last_name(called)}"
    return None


class CompiledCalls:
    def __init__(self, inference: Inference, patched: set[str], provided: set[str]) -> None:
        self._inference = inference
        self._patched = patched
        self._provided = provided
        self._seen: set[tuple[griffe.Object, griffe.Class | None]] = set()
        self._routes: dict[str, Route] = {}  # the surest to each op

    def check(self, starts: list[Route], survey: Survey) -> None:
        queues: list[deque[Route]] = [deque() for _ in range(_MOST_CONDITIONS + 1)]
        for route in starts:
            queues[route.conditions].append(route)
        for queue in queues:
            while queue:
                for route in self._step(queue.popleft()):
                    queues[route.conditions].append(route)
        for op, route in self._routes.items():
            if op.rpartition(".")[2] not in self._provided:
                _report(op, route, survey)

    def _functions(self, callee: Value) -> list[Value]:
        if isinstance(callee.obj, griffe.Function):
            return [callee]
        if callee.is_instance or not isinstance(callee.obj, griffe.Class):
            return []
        instance = Value(callee.obj, is_instance=True)
        found = (self._inference.attribute(instance, n) for n in ("__init__", "__post_init__"))
        return [method for method in found if method and method.obj.is_function]

    def _step(self, route: Route) -> Iterator[Route]:
        for callee in self._functions(route.callee):
            function, module = callee.obj, callee.obj.module
            key = (function, callee.receiver)
            if key in self._seen or not in_vllm(function.path) or function.path in self._patched:
                continue
            self._seen.add(key)
            through = (*route.through, function.path.removeprefix(f"{module.path}."))
            scope = Scope(module, callee.receiver, syntax(function))
            for called, is_certain in _calls(syntax(function), True):
                conditions = route.conditions + (not is_certain)
                if op := _compiled_op(called):
                    if op not in self._routes or conditions < self._routes[op].conditions:
                        self._routes[op] = Route(callee, route.site, conditions, through)
                    continue
                is_patched = f"{module.path}.{last_name(called)}" in self._patched
                if is_patched or conditions > _MOST_CONDITIONS:
                    continue
                if target := self._inference.evaluate(called, scope):
                    yield Route(target, route.site, conditions, through)


def _report(op: str, route: Route, survey: Survey) -> None:
    verb = "now calls" if route.is_certain else "may now call"
    message = f"vLLM {verb} the compiled `{op}`, through {' > '.join(route.through)}"
    advice = f"an op of your own under that name, or a patch of `{route.callee.obj.path}`"
    finding = route.site.finding("compiled-op", op, message, advice, is_break=route.is_certain)
    survey.report(finding, When.NEW, f"{'calls' if route.is_certain else 'may call'} {op}")
    survey.facts.add(f"may call {op}")
