"""The source has no import cycle, even through a function or `TYPE_CHECKING`."""

import ast
import graphlib
from pathlib import Path

from vllm_plugin import upstream
from vllm_plugin.upstream import plugins


def imported(file, modules):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in modules else node.module for name in names)


def test_the_modules_can_be_put_in_order():
    modules = plugins.own().modules | plugins.at(Path(upstream.__file__).parent).modules
    graph = {name: modules.keys() & imported(file, modules) for name, file in modules.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("vllm_plugin.ops") < order.index("vllm_plugin.worker.model_runner")
    assert "vllm_plugin.upstream.check" in order
