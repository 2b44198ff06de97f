"""How torch drives a family's devices: what a target returns from `target_accelerator`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import psutil
import torch

from vllm_plugin.compat import no_streams

# vLLM sizes the KV cache by these, and takes one that is missing for zero.
MEMORY_STATISTICS = (
    "allocated_bytes.all.current",
    "allocated_bytes.all.peak",
    "reserved_bytes.all.current",
)


class Accelerator:
    """A device family that torch knows. A member named as in `torch.accelerator` does the same.

    The defaults call torch. vLLM calls torch by name, so in a worker each member that a subclass
    overrides takes the place of torch's.
    """

    device_type: str
    dist_backend: str = "gloo"  # torch.distributed's, for tensors on the device
    visibility_variable: str | None = None  # lists the devices that a process may use

    current_device_index: Any = staticmethod(torch.accelerator.current_device_index)
    set_device_index: Any = staticmethod(torch.accelerator.set_device_index)
    synchronize: Any = staticmethod(torch.accelerator.synchronize)

    get_memory_info: Any = staticmethod(torch.accelerator.get_memory_info)
    memory_stats: Any = staticmethod(torch.accelerator.memory_stats)
    reset_peak_memory_stats: Any = staticmethod(torch.accelerator.reset_peak_memory_stats)
    empty_cache: Any = staticmethod(torch.accelerator.empty_cache)

    Stream: Any = torch.Stream
    Event: Any = torch.Event
    current_stream: Any = staticmethod(torch.accelerator.current_stream)
    set_stream: Any = staticmethod(torch.accelerator.set_stream)
    record_stream: Any = staticmethod(torch.Tensor.record_stream)

    # Whether kernels can read and write pinned host memory. If not, the plugin copies.
    has_pinned_views = False
    # A class with `capture_begin(pool=None)`, `capture_end`, `replay` and `reset`, if it has graphs
    Graph: Any = None

    def manual_seed_all(self, seed: int) -> None:
        torch.get_device_module(self.device_type).manual_seed_all(seed)

    def device_address(self, pinned_address: int) -> int:
        """Return the address at which the current device sees a byte of pinned host memory."""
        return pinned_address

    def graph_pool_handle(self) -> Any:
        """Return a new pool of memory for graphs that never run at the same time."""
        return None

    def is_current_stream_capturing(self) -> bool:
        return self.Graph is not None and bool(self.current_stream().is_capturing())

    @contextlib.contextmanager
    def graph(self, graph: Any, pool: Any = None, stream: Any = None) -> Iterator[None]:
        """Capture the block's work into `graph`, on `stream`."""
        self.synchronize()
        before = self.current_stream()
        self.set_stream(stream or self.Stream())
        graph.capture_begin(pool=pool)
        try:
            yield
        finally:
            graph.capture_end()
            self.set_stream(before)


class Cuda(Accelerator):
    """Any GPU that torch drives through `torch.cuda`."""

    device_type = "cuda"
    dist_backend = "nccl"
    visibility_variable = "CUDA_VISIBLE_DEVICES"
    has_pinned_views = True

    Stream, Event, Graph = torch.cuda.Stream, torch.cuda.Event, torch.cuda.CUDAGraph
    current_stream = staticmethod(torch.cuda.current_stream)
    graph: Any = torch.cuda.graph
    graph_pool_handle: Any = staticmethod(torch.cuda.graph_pool_handle)
    is_current_stream_capturing: Any = staticmethod(torch.cuda.is_current_stream_capturing)


class Cpu(Accelerator):
    """The host, where all work has ended when its call returns."""

    device_type = "cpu"

    Stream = current_stream = no_streams.Stream
    Event = no_streams.Event
    set_device_index = synchronize = staticmethod(no_streams.do_nothing)
    set_stream = record_stream = staticmethod(no_streams.do_nothing)
    reset_peak_memory_stats = empty_cache = staticmethod(no_streams.do_nothing)

    def current_device_index(self) -> int:
        return 0

    def manual_seed_all(self, seed: int) -> None:
        """vLLM seeds the CPU's generator itself."""

    def get_memory_info(self, device: Any = None) -> tuple[int, int]:
        memory = psutil.virtual_memory()
        return memory.available, memory.total

    def memory_stats(self, device: Any = None) -> dict[str, int]:
        return dict.fromkeys(MEMORY_STATISTICS, psutil.Process().memory_info().rss)


BUILT_IN: dict[str, Accelerator] = {"cuda": Cuda(), "cpu": Cpu()}
_in_use = dict(BUILT_IN)


def use(accelerator: Accelerator) -> None:
    """Make it the one that drives its type of device in this process."""
    _in_use[accelerator.device_type] = accelerator


def accelerator_of(device: torch.device) -> Accelerator:
    return _in_use[device.type]
