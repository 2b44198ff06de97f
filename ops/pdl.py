"""Programmatic dependent launch: a kernel is set up while the one before it still runs."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow_previous_kernel(DEPENDENT: tl.constexpr) -> None:
    """Wait for the previous kernel's writes, then let the next kernel be set up.

    Every program calls this before it touches what the previous kernel may have read or written.
    It waits first, so what was written two kernels ago may be read before the call.
    """
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def follow_if_needed(has_work, DEPENDENT: tl.constexpr) -> None:
    """A program without work leaves at once, but for one: this kernel must not end before the
    previous one, or the next would not wait for that."""
    if has_work | (tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0):
        follow_previous_kernel(DEPENDENT)


@triton.jit
def follow_or_run_alongside(has_work, alongside, DEPENDENT: tl.constexpr) -> None:
    """With `alongside`, the previous kernel is ours and touches nothing that this one writes or
    reads. Only the last program then waits, so that this kernel does not end first."""
    if DEPENDENT:
        if alongside == 0:
            follow_if_needed(has_work, DEPENDENT)
        elif tl.program_id(0) == tl.num_programs(0) - 1:
            follow_previous_kernel(DEPENDENT)
        elif has_work:  # The L1 cache may be older than the kernel before the previous one.
            tl.inline_asm_elementwise("fence.acq_rel.gpu;", "=r", [], tl.int32, False, 1)


@triton.jit
def prefetch_to_l2(ptrs, sizes) -> None:
    """Start reading `sizes` bytes at each pointer, both multiples of 16; give each thread one.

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
    """Launched behind a kernel, it makes that kernel's writes two kernels old for the next."""
