"""Programmatic dependent launch (PDL): a kernel is set up while the one before it still runs."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow_previous_kernel(DEPENDENT: tl.constexpr) -> None:
    """Wait for the previous kernel's writes, then trigger the next kernel's launch.

    Every program calls this before it touches what the previous kernel may have read or written.
    It waits first, so what was written two kernels ago may be read before the call.
    """
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def follow_if_needed(has_work, DEPENDENT: tl.constexpr) -> None:
    """Wait and trigger in the programs that have work, and in program 0.

    The others may exit at once. One must wait, because if this kernel ended before the previous
    one, the next would not wait for that.
    """
    if has_work | (tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0):
        follow_previous_kernel(DEPENDENT)


@triton.jit
def follow_or_run_alongside(has_work, overlap, DEPENDENT: tl.constexpr) -> None:
    """Wait as `follow_if_needed` does or, with `overlap`, run beside the previous kernel.

    `overlap` says that the previous kernel is ours and touches nothing that this one writes or
    reads. Only the last program then waits, so that this kernel does not end first.
    """
    if DEPENDENT:
        if overlap == 0:
            follow_if_needed(has_work, DEPENDENT)
        elif tl.program_id(0) == tl.num_programs(0) - 1:
            follow_previous_kernel(DEPENDENT)
        elif has_work:  # The L1 cache may be older than the kernel before the previous one.
            tl.inline_asm_elementwise("fence.acq_rel.gpu;", "=r", [], tl.int32, False, 1)


@triton.jit
def prefetch_to_l2(ptrs, sizes) -> None:
    """Prefetch `sizes` bytes at each pointer into L2, both multiples of 16; one pointer a thread.

    It is safe before `follow_previous_kernel`, since all writes pass through L2.
    """
    tl.inline_asm_elementwise(
        "{ .reg .pred any; setp.gt.s32 any, $2, 0; mov.b32 $0, 0; "
        "@any cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=r,l,r",
        [ptrs.to(tl.int64), sizes],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def spacer_kernel() -> None:
    """Do nothing, so that the next kernel may read the previous one's output before its wait."""
