"""Timing a piece of work on the active device."""

import statistics
import time
from collections.abc import Callable

import torch

from vllm_plugin.ops import interpreter

_ROUNDS = 5


def seconds_for(work: Callable[[], object], device: torch.device) -> float:
    """Return the median time of a few runs.

    On a GPU they are CUDA graph replays, so Python's time is left out. Any other device is timed
    from the host, launches included.
    """
    if device.type == "cuda":
        return _seconds_in_a_graph(work)
    if interpreter.is_on():  # It is slow, and has nothing to warm up.
        return _seconds_on_the_host(work, device)
    work()  # A kernel may compile or load at its first launch.
    return statistics.median(_seconds_on_the_host(work, device) for _ in range(_ROUNDS))


def _seconds_on_the_host(work: Callable[[], object], device: torch.device) -> float:
    def time_when_idle() -> float:
        if device.type not in ("cpu", "meta"):  # A launch returns before its kernel has run.
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    start = time_when_idle()
    work()
    return time_when_idle() - start


def _seconds_in_a_graph(work: Callable[[], object]) -> float:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()  # `torch.cuda.graph` would empty the allocator's cache each time
    try:
        work()
    finally:
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_ROUNDS + 1)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1000
