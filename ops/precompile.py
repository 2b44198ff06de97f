"""Precompiling kernels on every core, before anything launches them."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import Any

import torch
import triton

from vllm_plugin.ops.runtime import Runtime, using

_Launch = tuple[Any, tuple[Any, ...], dict[str, Any]]


@contextlib.contextmanager
def record_launches(runtime: Runtime) -> Iterator[list[_Launch]]:
    """Record kernel launches instead of running them. Meanwhile, the ops take meta tensors."""
    launches: list[_Launch] = []
    run = triton.JITFunction.run
    triton.JITFunction.run = lambda kernel, *args, **kwargs: launches.append((kernel, args, kwargs))
    try:
        # A target's own kernels need not be Triton's, so they cannot be given meta tensors.
        with using(Runtime(replace(runtime.limits, device_type="meta"), runtime.tiles)):
            yield launches
    finally:
        triton.JITFunction.run = run


def _specialisation_key(launch: _Launch) -> str:
    """Return a key that is equal for launches which compile to the same kernel."""
    kernel, args, kwargs = launch

    def describe(value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            return value.dtype, value.data_ptr() % 16 == 0
        if type(value) is int:
            return name in kernel.do_not_specialize or (value == 1, value % 16 == 0)
        return value

    constant = {param.name for param in kernel.params if param.is_constexpr}
    named = zip(kernel.arg_names, args, strict=False)
    described = [value if name in constant else describe(value, name) for name, value in named]
    return repr((kernel.fn, described, {**kwargs, "grid": None}))


def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16), "precompile")


class Precompilation:
    """A background compilation of recorded launches.

    It starts at once, on threads: Triton's compiler and ptxas run outside the GIL.
    """

    def __init__(self, launches: list[_Launch], device: torch.device) -> None:
        self._device = device
        if launches:
            # Triton makes these on first use, and threads would each make their own.
            index = triton.runtime.driver.active.get_current_device()
            for kernel, _, _ in launches:
                kernel.device_caches[index]
                # In Triton 3.6 this depends on which helpers were hashed before, so a race between
                # threads would make the next start miss the cache.
                _ = kernel.cache_key
        variants = {_specialisation_key(launch): launch for launch in launches}
        pool = _threads()
        self._jobs: dict[Future[Any], Any] = {
            pool.submit(self._compile, *launch): launch[0] for launch in variants.values()
        }
        pool.shutdown(wait=False)

    def _compile(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        on_gpu = self._device.type == "cuda"
        with torch.cuda.device(self._device) if on_gpu else contextlib.nullcontext():
            return kernel.run(*args, **{**kwargs, "warmup": True})

    def _fill_launcher_cache(self) -> None:
        """Build each kernel's C launcher on threads, so that Triton's cache holds it.

        Each takes a C compiler's time. Triton 3.6 loads all of them into one module, where threads
        get each other's, so these are thrown away and nothing else may launch meanwhile.
        """
        with _threads() as pool:
            for job in self._jobs:
                if job.exception() is None:
                    kernel, make = job.result(), triton.runtime.driver.active.launcher_cls
                    pool.submit(make, kernel.src, kernel.metadata)

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[Any]:
        """Yield each kernel once it is ready, or its error, which its launch would meet again.

        A Gluon kernel's error is raised here: no tile is to blame, and its first launch may come
        only with a request.
        """
        for job in as_completed(self._jobs):
            yield job.result() if self._jobs[job].is_gluon() else job.exception() or job.result()
        if self._device.type == "cuda":
            self._fill_launcher_cache()
