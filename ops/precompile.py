"""Precompiling kernels on every core, before anything launches them."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import triton
from triton.runtime.interpreter import InterpretedFunction

from vllm_plugin.ops import interpreter
from vllm_plugin.ops.runtime import Runtime, replaceable_ops, using

_Launch = tuple[Any, tuple[Any, ...], dict[str, Any]]


def _is_descriptor(value: Any) -> bool:
    return type(value).__name__ == "TensorDescriptor"  # Triton and Gluon each have a class.


def _without_memory(value: Any) -> Any:
    """Keep of an argument's tensors what a compiler reads: the dtype and the alignment."""
    if isinstance(value, torch.Tensor):
        start = value.data_ptr() % 16 // value.element_size()
        return torch.empty(16, dtype=value.dtype, device="meta")[start:]
    if _is_descriptor(value):
        value = copy.copy(value)
        value.base = _without_memory(value.base)
    return tuple(map(_without_memory, value)) if type(value) is tuple else value


@contextlib.contextmanager
def record_launches(
    runtime: Runtime, device_type: str = "meta", seen: set[str] | None = None
) -> Iterator[list[_Launch]]:
    """Record each variant of a kernel in place of launching it.

    Meanwhile the ops take tensors of `device_type`. Recordings that share `seen` share no variant.
    """
    launches: list[_Launch] = []
    seen = set() if seen is None else seen
    kind: Any = InterpretedFunction if interpreter.is_on() else triton.JITFunction
    run, inside_replaced = kind.run, 0

    def for_its_shapes(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal inside_replaced
        inside_replaced += 1
        try:
            return op(*args, **kwargs)
        finally:
            inside_replaced -= 1

    def record(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if kind is InterpretedFunction:  # There is nothing to compile.
            return None
        if kwargs["warmup"]:  # from the threads of an earlier `Precompilation`
            return run(kernel, *args, **kwargs)
        if not inside_replaced and (key := _specialisation_key((kernel, args, kwargs))) not in seen:
            seen.add(key)
            launches.append((kernel, tuple(map(_without_memory, args)), kwargs))
        return None

    # A replacement need not be Triton's, so it would run. Ours stands in, and is not recorded,
    # since it may not compile for this chip.
    stand_ins = {name: partial(for_its_shapes, replaceable_ops()[name]) for name in runtime.kernels}
    limits = replace(runtime.limits, device_type=device_type)
    kind.run = record
    try:
        with using(Runtime(limits, runtime.tiles, stand_ins)):
            yield launches
    finally:
        kind.run = run


def _specialisation_key(launch: _Launch) -> str:
    """Return a key that is equal for launches which compile to the same kernel."""
    kernel, args, kwargs = launch

    def describe(value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            return value.dtype, value.data_ptr() % 16 == 0
        if isinstance(value, tuple):
            return [describe(each, "") for each in value]
        if _is_descriptor(value):
            return vars(value) | {"base": value.base.dtype, "shape": None, "strides": None}
        if type(value) is int:
            return name in kernel.do_not_specialize or (value == 1, value % 16 == 0)
        return value

    constant = {param.name for param in kernel.params if param.is_constexpr}
    named = zip(kernel.arg_names, args, strict=False)
    described = [value if name in constant else describe(value, name) for name, value in named]
    options = {name: _without_memory(value) for name, value in kwargs.items() if name != "grid"}
    return repr((kernel.fn, described, options))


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
        self._jobs: dict[Future[Any], _Launch] = {
            pool.submit(self._compile, *launch): launch for launch in variants.values()
        }
        pool.shutdown(wait=False)

    def _compile(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch.accelerator.device_index(self._device.index):  # Each thread has its own.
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
        only with a request. It gets a second try alone, since one can fail by chance on a thread.
        """
        failed = []
        for job in as_completed(self._jobs):
            if job.exception() is not None and self._jobs[job][0].is_gluon():
                failed.append(self._jobs[job])
            else:
                yield job.exception() or job.result()
        for launch in failed:
            yield self._compile(*launch)
        if self._device.type not in ("cpu", "meta"):  # Only an accelerator launches them.
            self._fill_launcher_cache()
