"""A guard against a race in Triton's code for Hopper.

Where a loop's `tl.dot` has its left operand in registers, Triton leaves the wgmma running into the
next step, which may overwrite those registers. `tests/ops/wgmma_races.py` finds that in the SASS.
"""

import triton
import triton.language as tl

from vllm_plugin.ops import interpreter
from vllm_plugin.ops.limits import DeviceLimits


def has_wgmma(limits: DeviceLimits) -> bool:
    return limits.arch == "sm_90" and not interpreter.is_on()


@triton.jit
def wait_for_wgmma(acc):
    """Return an fp32 accumulator unchanged, by a use for which the compiler must wait."""
    return tl.inline_asm_elementwise("mov.f32 $0, $1;", "=f,f", [acc], tl.float32, False, 1)
