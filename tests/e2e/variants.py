"""Which kernels compile after start-up. Where kernels are interpreted, which a GPU would."""

import functools
from unittest import mock

import triton
from triton.backends.compiler import BaseBackend
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import KernelInterface, create_function_from_signature

from vllm_plugin.ops.tiles import InterpreterTiles
from vllm_plugin.worker.gpu_worker import GpuWorker
from vllm_plugin.worker.precompile import Precompiler

_compiled = []  # in the engine's process


@functools.cache
def _binder(kernel):
    """Triton's own function from a launch's arguments to what it specialises on."""
    if not isinstance(kernel, triton.JITFunction):
        kernel = triton.JITFunction(kernel.fn, **kernel.kwargs)
    return create_function_from_signature(kernel.signature, kernel.params, BaseBackend)


def _variant(kernel, args, kwargs):
    names, specialisation, options = _binder(kernel)(*args, **kwargs)
    parts = (f"{name}={part}" for name, part in zip(names, specialisation, strict=True))
    return f"{kernel.fn.__module__}.{kernel.fn.__name__}({'; '.join(parts)}) {options}"


def _report_new_variants():
    launcher, seen = KernelInterface.__getitem__, set()

    def launch(kernel, grid, /, *args, **kwargs):
        if isinstance(kernel, InterpretedFunction | triton.JITFunction):  # not an autotuner
            variant = _variant(kernel, args, kwargs)
            if variant not in seen and triton.knobs.runtime.jit_post_compile_hook is _note:
                _compiled.append(variant)
            seen.add(variant)
        return launcher(kernel, grid)(*args, **kwargs)

    KernelInterface.__getitem__ = lambda kernel, grid: functools.partial(launch, kernel, grid)


def start_as_on_a_gpu():
    """Have a simulated device's worker precompile, and count a variant's first launch as that."""
    init_device = GpuWorker.init_device

    def with_a_precompiler(worker):
        init_device(worker)
        worker.precompiler = Precompiler(worker.kernel_runtime, worker.vllm_config, worker.device)

    GpuWorker.init_device = with_a_precompiler
    _report_new_variants()
    # These two of the interpreter's tiles follow the batch size, since it compiles nothing.
    rows, routing = InterpreterTiles.rows, InterpreterTiles.routing
    InterpreterTiles.rows = lambda self, width, _, *a, **kw: rows(self, width, 32, *a, **kw)
    InterpreterTiles.routing = lambda self, experts, _, limits: routing(self, experts, 32, limits)


def _note(*, fn, key, **_):
    _compiled.append(f"{fn.module}.{fn.name} {key}")


def watching():
    """Return a context in which what compiles is added to `compiled`."""
    return mock.patch.object(triton.knobs.runtime, "jit_post_compile_hook", _note)


def compiled(llm):
    return _compiled
