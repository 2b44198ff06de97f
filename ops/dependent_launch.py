"""Programmatic dependent launch: a kernel is set up while the one before it still runs."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow_previous_kernel(DEPENDENT: tl.constexpr) -> None:
    """Wait for the previous kernel's writes, then let the next kernel be set up.

    Every program calls this before it touches what the previous kernel may have read or written.
    Waiting first means that at most two of our kernels overlap, so what was written two kernels
    ago may be read before the call.
    """
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()
