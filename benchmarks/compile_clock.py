"""How long a worker spends compiling Triton kernels, which stock vLLM does as it serves."""

import time
from typing import Any

import triton


class CompileClock:
    """It counts from when it is made. Loading a kernel from Triton's cache on disk counts too."""

    def __init__(self) -> None:
        self._seconds, self._start = 0.0, 0.0
        hooks = triton.knobs.runtime
        self._vllms_hook = hooks.jit_post_compile_hook
        hooks.jit_cache_hook, hooks.jit_post_compile_hook = self._before, self._after

    def _before(self, **_: Any) -> None:
        self._start = time.perf_counter()

    def _after(self, **details: Any) -> None:
        self._seconds += time.perf_counter() - self._start
        if self._vllms_hook is not None:
            self._vllms_hook(**details)

    def take(self) -> float:
        """Return the seconds since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds
