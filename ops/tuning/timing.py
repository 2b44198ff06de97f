"""Timing a piece of work on the active device."""

import statistics
import time
from collections.abc import Callable

import torch

_ROUNDS = 5


def seconds_for(work: Callable[[], object], device: torch.device) -> float:
    """Return the median time of a few runs.

    On a GPU they are CUDA graph replays, so Python's time is left out.
    """
    if device.type != "cuda":
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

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
