"""Whatever the engine calls of the ops launches kernels only inside an op that can be replaced."""

import ast
import inspect
from types import CodeType, ModuleType

import pytest
import triton
from triton.runtime.interpreter import InterpretedFunction

from tests.support import ROOT
from vllm_plugin.ops import runtime
from vllm_plugin.ops.attention.cascade import CascadePlanner
from vllm_plugin.ops.lora.shrink import launch_shrink
from vllm_plugin.ops.matmul.dispatch import matmul
from vllm_plugin.ops.moe.quantised import launch_quantised_experts

PACKAGE = "vllm_plugin.ops"
# It checks the chip at start-up under batch invariance, and serves no request.
OUTSIDE_REQUESTS = {f"{PACKAGE}.matmul.invariant.tiles_agree"}


def imported_by_the_engine():
    """Yield the dotted name of all that the source imports from the ops, or reads from `ops`."""
    for folder in "worker", "attention", "vllm_plugin":
        for file in (ROOT / folder).rglob("*.py"):
            nodes, imported = list(ast.walk(ast.parse(file.read_text()))), {}
            for node in nodes:
                if isinstance(node, ast.ImportFrom):
                    imported |= {n.asname or n.name: f"{node.module}.{n.name}" for n in node.names}
            imported = {name: path for name, path in imported.items() if path.startswith(PACKAGE)}
            yield from imported.values()
            for node in nodes:
                owner = isinstance(node, ast.Attribute) and imported.get(ast.unparse(node.value))
                if owner and isinstance(resolve(owner), ModuleType):
                    yield f"{owner}.{node.attr}"


def resolve(path):
    module, _, name = path.rpartition(".")
    return getattr(__import__(module, fromlist=[name]), name)


def names_in(code):
    inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def is_ours(value):
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(name).startswith(PACKAGE)


def methods(kind, names):
    members = (getattr(kind, name, None) for name in names)
    return [member.fget if isinstance(member, property) else member for member in members]


def kernels_reached(entry):
    """Follow the names in an entry's code to kernels, but not into a replaceable op."""
    pending = methods(entry, dir(entry)) if inspect.isclass(entry) else [entry]
    portable, seen, kernels = set(runtime.replaceable_ops().values()), set(), set()
    while pending:
        value = pending.pop()
        if isinstance(value, triton.JITFunction | InterpretedFunction):
            kernels.add(value.fn.__name__)
            continue
        function = inspect.unwrap(getattr(value, "__func__", value))
        if not inspect.isfunction(function) or function in portable or function in seen:
            continue
        seen.add(function)
        names = names_in(function.__code__) if is_ours(function) else set()
        # A Gluon kernel is imported where it is launched.
        kernels |= {
            name for name in names - function.__globals__.keys() if name.endswith("_kernel")
        }
        for used in (function.__globals__.get(name) for name in names):
            has_members = isinstance(used, type | ModuleType) and is_ours(used)
            pending += methods(used, names | {"__init__"}) if has_members else [used]
    return kernels


@pytest.mark.parametrize("entry", [matmul, launch_shrink, launch_quantised_experts, CascadePlanner])
def test_a_bare_launcher_would_be_found(entry):
    assert kernels_reached(entry)


def test_the_engine_reaches_no_kernel_outside_a_replaceable_op():
    entries = set(imported_by_the_engine())
    assert {f"{PACKAGE}.linear", f"{PACKAGE}.step.block_tables.PinnedBlockTables"} <= entries
    launching = {path for path in entries if kernels_reached(resolve(path))}
    assert launching == OUTSIDE_REQUESTS
