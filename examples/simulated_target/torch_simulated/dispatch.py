"""torch's ops and Triton's kernels on the device: each runs on the CPU, on views of its memory."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from triton.runtime.interpreter import GridExecutor

from torch_simulated import TYPE
from torch_simulated.graphs import Graph, launch

_ON_THE_HOST = "{} got a tensor of the host's, which the simulated device cannot reach"


def _is_here(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == TYPE


def on_host(value: Any) -> Any:
    """Return an argument as the CPU's kernels take it."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, list):
        return [*map(on_host, value)]
    return torch.ops.simulated.on_host.default(value) if _is_here(value) else value


def _copy(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if Graph.capturing and any(each.is_cpu and not each.is_pinned() for each in (source, target)):
        raise RuntimeError("A graph cannot capture a copy that waits for the host")
    launch(partial(on_host(target).copy_, on_host(source)))
    return target


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("meta")
    return torch.empty_like(value, device="meta") if _is_here(value) else value


def _as_declared(value: Any, argument: Any) -> Any:
    """Make a tensor again of a number that torch has unwrapped on its way to Python."""
    if isinstance(value, int | float) and isinstance(argument.type, torch.TensorType):
        return torch.as_tensor(np.array(value), device="cpu")
    return value


def _run(op: Any, *args: Any, **kwargs: Any) -> Any:
    schema = op._schema
    args = tuple(map(_as_declared, args, schema.arguments))
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    if any(isinstance(each, torch.Tensor) and each.is_cpu and each.ndim for each in given.values()):
        raise RuntimeError(_ON_THE_HOST.format(op))

    def trial(**outs: torch.Tensor) -> Any:
        """Run it for its results. A capture has no values, so it only finds their shapes."""
        seen = _on_meta if Graph.capturing else on_host
        return op(*tree_map(seen, args), **tree_map(seen, kwargs) | outs)

    def on_cpu() -> Callable[[], Any]:
        return partial(op, *map(on_host, args), **{name: on_host(kwargs[name]) for name in kwargs})

    if not (written := [given[each.name] for each in schema.arguments if each.is_write]):
        return _to_device(on_cpu(), trial() if Graph.capturing else None)
    outs = {each.name: given[each.name] for each in schema.arguments if each.is_out}
    if any(not out.numel() for out in outs.values()):  # Those take the shapes of the results.
        device = "meta" if Graph.capturing else "cpu"
        trial(**(sized := {name: out.new_empty(0, device=device) for name, out in outs.items()}))
        for name, out in outs.items():
            out.resize_(sized[name].shape)
    launch(on_cpu())
    return tuple(written) if len(schema.returns) > 1 else written[0] if schema.returns else None


def _to_device(work: Callable[[], Any], shapes: Any) -> Any:
    """Run an op that makes its own results, or capture it if their `shapes` are given."""
    found = work() if shapes is None else shapes
    results = tree_map_only(torch.Tensor, partial(torch.empty_like, device=TYPE), found)
    views = [on_host(each) for each in tree_leaves(results)]

    def store() -> None:
        values = found if shapes is None else work()
        for view, value in zip(views, tree_leaves(values), strict=True):
            if torch.is_tensor(view):
                view.copy_(value)

    launch(store)
    return results


def _interpret_in_place() -> None:
    """Have Triton's interpreter work on the device's memory, where it would copy each storage."""
    interpret = GridExecutor.__call__

    def launch_kernel(kernel: Any, *args: Any, **kwargs: Any) -> None:
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        if any(map(_is_here, tensors)) and any(each.is_cpu for each in tensors):
            raise RuntimeError(_ON_THE_HOST.format(kernel.fn.__name__))
        args, kwargs = tree_map(on_host, (args, kwargs))
        launch(partial(interpret, kernel, *args, **kwargs))

    GridExecutor.__call__ = launch_kernel


@functools.cache
def register() -> list[torch.library.Library]:
    """Register the ops. The cache keeps their libraries alive."""
    every, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    every.fallback(_run, "PrivateUse1")
    aten.impl("_copy_from", _copy, "PrivateUse1")
    aten.impl("convolution", partial(_run, torch.ops.aten.convolution.default), "PrivateUse1")
    aten.impl("record_stream", lambda tensor, stream: None, "PrivateUse1")
    _interpret_in_place()
    return [every, aten]
