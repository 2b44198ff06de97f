"""CUDA graphs, simulated on the interpreter: a capture records launches, and a replay repeats them.

As on a GPU, a replay runs no Python of the step, and reads the tensors that were captured. So it
shows padding, and what a capture has frozen. It shows nothing of streams or of a shared pool.
"""

import contextlib
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime.interpreter import GridExecutor

from vllm_plugin.targets.accelerator import accelerator_of
from vllm_plugin.worker.step import graphs

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def _repeat(op, args, kwargs, captured):
    for old, new in zip(tree_leaves(captured), tree_leaves(op(*args, **kwargs)), strict=True):
        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "vllm":  # Python, which launches kernels in turn
            with self:
                return op.redispatch(_CPU, *args, **kwargs)
        result = op(*args, **kwargs)
        if "empty" in op.name():  # No kernel fills it until a replay, and it may hold indices.
            result.zero_()
        if torch.Tag.inplace_view not in op.tags:
            self.launches.append(partial(_repeat, op, args, kwargs, result))
        return result

    @torch.inference_mode()
    def replay(self):
        for launch in self.launches:
            launch()


@contextlib.contextmanager
def _capturing(graph, pool, stream):
    launch = GridExecutor.__call__

    def record(kernel, *args, **kwargs):
        graph.launches.append(partial(launch, kernel, *args, **kwargs))

    with mock.patch.object(GridExecutor, "__call__", record), graph:
        yield


def launches_of_vllm(runner):
    """The launches of vLLM's own kernels in its graphs, with a dtype in each tensor's place."""

    def described(value):
        return value.dtype if isinstance(value, torch.Tensor) else value

    captured = runner.fast_step.graphs._graphs.values()
    graphs = [graph for each in captured for graph in (each.first, *each.second.values())]
    found = {}
    for launch in (launch for graph in graphs for launch in graph.launches):
        kernel, *args = launch.args
        if isinstance(kernel, GridExecutor) and kernel.fn.__module__.startswith("vllm."):
            name = f"{kernel.fn.__module__}:{kernel.fn.__name__}"
            found[name] = tree_map(described, (args, launch.keywords))
    return found


@torch.inference_mode()
def capture(runner, batch_sizes):
    """From now on the runner's fast steps are replays."""
    context = contextlib.nullcontext(SimpleNamespace(stream=None))
    fakes = {"Graph": Graph, "graph": _capturing}
    with (
        mock.patch.multiple(accelerator_of(runner.device), **fakes),
        mock.patch.object(graphs, "graph_capture", return_value=context),
    ):
        steps = runner.fast_step.graphs
        steps.capture([size * steps.width for size in batch_sizes], pool=None)
    # The next replay overwrites the tokens. A device has copied them to the host by then.
    compute = runner.sampler.logprobs_for
    runner.sampler.logprobs_for = lambda logits, ids, *rest: compute(logits, ids.clone(), *rest)
