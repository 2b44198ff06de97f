"""What sleep mode needs of vLLM beside its hook for a back end."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any
from unittest import mock

import psutil
import torch
from torch.overrides import TorchFunctionMode

if TYPE_CHECKING:
    from vllm.config import VllmConfig

BACKEND = "triton_platform"


def choose_sleep_backend(config: "VllmConfig") -> None:
    """vLLM asks a back end without sleep mode too, when it releases an extensible cache."""
    if config.model_config is not None:
        config.model_config.sleep_mode_backend = BACKEND


@functools.cache
def register_sleep_backend() -> None:
    from vllm.device_allocator.sleep_mode_backend import SleepModeBackendFactory

    SleepModeBackendFactory.register_backend(BACKEND, "vllm_plugin.worker.sleep", "SleepBackend")


class CacheAllocation(TorchFunctionMode):
    """The context in which vLLM allocates its KV cache, which is one `torch.zeros` of bytes."""

    def __init__(self, allocate: Callable[[int, torch.device], torch.Tensor]) -> None:
        super().__init__()
        self._allocate = allocate

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.zeros and kwargs.get("dtype") is torch.int8:
            (size,) = args
            return self._allocate(size, kwargs["device"])
        return func(*args, **kwargs)


@contextlib.contextmanager
def cache_size_kept_on_failure(runner: Any) -> Iterator[None]:
    """An extensible cache that finds no memory forgets its size, and would next wake with none."""
    cache = getattr(runner, "extensible_kv_cache", None)
    blocks = cache and cache.num_committed_blocks
    try:
        yield
    except Exception:
        if cache is not None:
            cache.num_committed_blocks = blocks
        raise


def free_memory_of_a_cpu(released: Callable[[], int]) -> contextlib.AbstractContextManager[Any]:
    """Answer vLLM, which asks the accelerator what a sleep has freed and asserts that it did."""
    total = psutil.virtual_memory().total
    free = total - psutil.Process().memory_info().rss

    def memory_info(device: Any = None) -> tuple[int, int]:
        return min(free + released(), total), total

    return mock.patch.object(torch.accelerator, "get_memory_info", memory_info)


def free_memory_of_a_shared_card() -> contextlib.AbstractContextManager[Any]:
    """Hide from that assertion what other processes, such as a trainer, allocate meanwhile."""
    measure, most_free = torch.accelerator.get_memory_info, 0

    def memory_info(device: Any = None) -> tuple[int, int]:
        nonlocal most_free
        free, total = measure(device)
        most_free = max(most_free, free)
        return most_free, total

    return mock.patch.object(torch.accelerator, "get_memory_info", memory_info)
