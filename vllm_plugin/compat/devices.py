"""Patches that lead vLLM's calls of torch to a device's `Accelerator`, where that is not CUDA's."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from vllm.platforms import current_platform

from vllm_plugin.compat.patches import Patch
from vllm_plugin.targets.accelerator import Accelerator

# The torch names under which vLLM calls each member, on any device
TORCH_NAMES = {
    "current_device_index": ["torch.accelerator.current_device_index"],
    "set_device_index": ["torch.accelerator.set_device_index"],
    "synchronize": ["torch.accelerator.synchronize"],
    "get_memory_info": ["torch.accelerator.get_memory_info"],
    # `memory_reserved` and its like read the second.
    "memory_stats": ["torch.accelerator.memory_stats", "torch.accelerator.memory.memory_stats"],
    "reset_peak_memory_stats": ["torch.accelerator.reset_peak_memory_stats"],
    "empty_cache": ["torch.accelerator.empty_cache"],
    "Stream": ["torch.Stream"],
    "Event": ["torch.Event"],
    "current_stream": ["torch.accelerator.current_stream"],
    "set_stream": ["torch.accelerator.set_stream"],
}


@contextlib.contextmanager
def _on_stream(accelerator: Accelerator, stream: Any) -> Iterator[None]:
    """Change streams through `torch.cuda.set_stream`, where vLLM notes which one is current."""
    before = accelerator.current_stream()
    torch.cuda.set_stream(stream or before)
    try:
        yield
    finally:
        torch.cuda.set_stream(before)


@functools.cache
def device_patches(accelerator: Accelerator) -> list[Patch]:
    if accelerator.device_type == "cuda":
        return []
    overridden = {
        name: getattr(accelerator, member)
        for member, names in TORCH_NAMES.items()
        for name in names
        if getattr(accelerator, member) is not getattr(Accelerator, member)
    }
    if (record := accelerator.record_stream) is not Accelerator.record_stream:
        overridden["torch.Tensor.record_stream"] = lambda tensor, stream: record(tensor, stream)
    of_cuda = {
        "torch.cuda.Stream": accelerator.Stream,
        "torch.cuda.Event": accelerator.Event,
        # torch.compile, which some models call, fails if this is `torch.accelerator`'s own object.
        "torch.cuda.current_stream": functools.partial(accelerator.current_stream),
        "torch.cuda.stream": functools.partial(_on_stream, accelerator),
        "vllm.utils.torch_utils.prev_set_stream": accelerator.set_stream,
    }
    if accelerator.Graph is not None:
        of_cuda |= {
            "torch.cuda.CUDAGraph": accelerator.Graph,
            "torch.cuda.graph": accelerator.graph,
        }
    return [
        *(Patch(*each, "The device does it otherwise than torch.") for each in overridden.items()),
        *(Patch(*each, "vLLM's runner calls CUDA's on any device.") for each in of_cuda.items()),
    ]


def view_through_the_platform(compiled: object, pinned: torch.Tensor) -> torch.Tensor:
    view: torch.Tensor = current_platform.get_accelerator_view_from_cpu_tensor(pinned)
    return view
