"""A trial of each member of an `Accelerator`, so that a mistake is named before vLLM meets it."""

from collections.abc import Callable, Iterator

import torch

from vllm_plugin.compat.views import device_view
from vllm_plugin.errors import UnsupportedError
from vllm_plugin.targets.accelerator import MEMORY_STATISTICS, Accelerator


def _trials(
    accelerator: Accelerator, device: torch.device
) -> Iterator[tuple[str, Callable[[], bool]]]:
    """Yield the members that each trial uses, and the trial, which tells whether they work."""

    def selects() -> bool:
        accelerator.set_device_index(device)
        return bool(accelerator.current_device_index() == (device.index or 0))

    def has_collectives() -> bool:
        backend = accelerator.dist_backend
        if backend not in torch.distributed.Backend.backend_list:
            raise LookupError(f"{backend!r} is not registered with torch.distributed")
        return True

    def copies() -> bool:
        return (torch.arange(3, device="cpu").to(device) + 1).tolist() == [1, 2, 3]

    def knows_its_memory() -> bool:
        free, total = accelerator.get_memory_info(device)
        return bool(0 < free <= total)

    def counts_allocations() -> bool:
        held = torch.zeros(1 << 10, device=device)
        accelerator.empty_cache()
        accelerator.reset_peak_memory_stats(device)
        stats = accelerator.memory_stats(device)
        return all(stats[name] >= held.nbytes for name in MEMORY_STATISTICS)

    def changes_streams() -> bool:
        main, other = accelerator.current_stream(device), accelerator.Stream(device)
        tensor = torch.zeros(1, device=device)
        other.wait_stream(main)
        accelerator.set_stream(other)
        accelerator.record_stream(tensor.add_(1), other)
        accelerator.set_stream(main)
        accelerator.synchronize()
        return tensor.item() == 1

    def waits_for_events() -> bool:
        event = accelerator.Event(blocking=True)
        event.record()
        event.synchronize()
        return bool(event.query())

    def shares_pinned_memory() -> bool:
        pinned = torch.zeros(4, dtype=torch.int32, device="cpu", pin_memory=True)
        view = device_view(pinned, device)
        pinned += 2
        view.add_(1)
        accelerator.synchronize()
        return pinned.tolist() == [3] * 4

    def replays() -> bool:
        graph, count = accelerator.Graph(), torch.zeros(1, device=device)
        with accelerator.graph(graph, accelerator.graph_pool_handle(), accelerator.Stream(device)):
            count.add_(1)
            was_capturing = accelerator.is_current_stream_capturing()
        graph.replay()
        graph.replay()
        return count.item() == 2 and was_capturing and not accelerator.is_current_stream_capturing()

    yield "set_device_index and current_device_index", selects
    yield f"device_type, since torch cannot compute on {device}", copies
    yield "dist_backend", has_collectives
    yield "get_memory_info", knows_its_memory
    yield "memory_stats, reset_peak_memory_stats and empty_cache", counts_allocations
    yield "Stream, current_stream, set_stream, record_stream and synchronize", changes_streams
    yield "Event", waits_for_events
    if accelerator.has_pinned_views:
        yield "has_pinned_views and device_address", shares_pinned_memory
    if accelerator.Graph is not None:
        yield "Graph, graph_pool_handle and is_current_stream_capturing", replays


def check_accelerator(target: str, accelerator: Accelerator, device: torch.device) -> None:
    for members, works in _trials(accelerator, device):
        failure = None
        try:
            if works():
                continue
        except Exception as error:
            failure = error
        raise UnsupportedError(
            f"The Accelerator of the target {target!r} fails its trial of {members}: "
            f"{repr(failure) if failure else 'the result is wrong'}. "
            "Override or correct that, as docs/porting.md describes."
        ) from failure
