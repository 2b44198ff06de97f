"""Timing kernels side by side, by CUDA graph replays."""

import contextlib
import os
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks.report import describe_setup
from benchmarks.turns import turn
from vllm_plugin.ops.shapes import ceil_div

# Launches cycle through layers of this much memory, several times any L2, as a model's do.
WORKING_SET = 512 << 20
# vLLM passes 32 inside CUDA graphs and 0 (FA3's own choice) outside. The faster one counts.
FA3_SPLITS = (0, 32)
_UNTIL_EXIT = contextlib.ExitStack()


def start_on_hopper() -> str:
    """Lock the GPU and describe the set-up. What is imported from vLLM afterwards is stock."""
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9:
        raise SystemExit("This benchmark needs a Hopper GPU (H100 or H200)")
    os.environ["VLLM_TRITON_TARGET"] = "off"
    _UNTIL_EXIT.enter_context(turn(alone=True))
    torch.manual_seed(0)
    return describe_setup(torch.cuda.get_device_name())


def count_layers(layer_bytes: int) -> int:
    return max(2, ceil_div(WORKING_SET, layer_bytes))


def disagreement(a: torch.Tensor, b: torch.Tensor) -> float:
    """Return the largest relative L2 error of any row."""
    return float(((a.float() - b.float()).norm(dim=-1) / b.float().norm(dim=-1)).max())


def race(
    case: str,
    contenders: Sequence[Callable[[Any, torch.Tensor], Any]],
    layers: Sequence[Any],
    like: torch.Tensor,
    rounds: int = 15,
    rounded_to: torch.dtype | None = None,
    tolerance: float | None = None,
    replays: int = 1,
) -> list[float]:
    """Return each contender's median microseconds a layer. Exit unless their results agree.

    A contender is given a layer and a tensor `like` the result, and returns its result.
    `rounded_to` is a coarser dtype that their numbers are quantised to on the way. `tolerance`
    replaces the limit of a single rounding, for kernels that round many times. With many `replays`
    in a row, the card's clock settles to each contender's own power.
    """
    graphs, results = [], []
    for run in contenders:
        out = torch.empty_like(like)
        run(layers[0], out)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for layer in layers:
                result = run(layer, out)
        graphs.append(graph)
        results.append(result.fill_(torch.nan))

    times: list[list[float]] = [[] for _ in graphs]
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(rounds):
        for graph, samples in zip(graphs, times, strict=True):
            for event in start, end:  # The first replays keep the GPU busy.
                for _ in range(replays):
                    graph.replay()
                event.record()
            end.synchronize()
            samples.append(1000 * start.elapsed_time(end) / len(layers) / replays)
    # Each may be off by one ulp of the result, or by half an ulp of the coarser dtype.
    limit = torch.finfo(rounded_to).eps if rounded_to else 2 * torch.finfo(like.dtype).eps
    for other in results[1:]:
        difference = disagreement(results[0], other)
        if not difference <= (tolerance or limit):
            raise SystemExit(f"{case}: the results differ by {difference:.2e}")
    return [round(statistics.median(samples), 2) for samples in times]
