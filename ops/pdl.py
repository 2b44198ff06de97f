"""Programmatic dependent launch (PDL): a kernel is set up while the one before it still runs."""

import triton
import triton.language as tl

try:
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
except ImportError:  # A vendor's Triton may have no NVIDIA part. Without USE_PDL, none is called.
    gdc_launch_dependents = gdc_wait = None

TRITON_HAS_PDL = gdc_wait is not None


@triton.jit
def pdl_wait_and_trigger(USE_PDL: tl.constexpr) -> None:
    """Wait for the previous kernel's writes, then trigger the next kernel's launch.

    Every program calls this before it touches what the previous kernel may have read or written.
    It waits first, so what was written two kernels ago may be read before the call.
    """
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def pdl_wait_if_work(has_work, USE_PDL: tl.constexpr) -> None:
    """Wait and trigger in the programs that have work, and in program 0.

    The others may exit at once. One must wait, because if this kernel ended before the previous
    one, the next would not wait for that.
    """
    if has_work | (tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0):
        pdl_wait_and_trigger(USE_PDL)


@triton.jit
def pdl_wait_or_overlap(has_work, overlap, USE_PDL: tl.constexpr) -> None:
    """Wait as `pdl_wait_if_work` does or, with `overlap`, run beside the previous kernel.

    `overlap` says that the previous kernel is ours and touches nothing that this one writes or
    reads. Only the last program then waits, so that this kernel does not end first, and the next
    is not launched before the previous one has ended.
    """
    if USE_PDL:
        if overlap == 0:
            pdl_wait_if_work(has_work, USE_PDL)
        elif tl.program_id(0) == tl.num_programs(0) - 1:
            pdl_wait_and_trigger(USE_PDL)
        elif has_work:
            pdl_run_beside(USE_PDL)


@triton.jit
def pdl_run_beside(USE_PDL: tl.constexpr) -> None:
    """Go on beside the previous kernel, and trigger the next. A program must `pdl_wait` later.

    The previous kernel must be ours, so that all before it have ended, and the next must not read
    its results. Until the wait, this one writes nothing and reads only what is older.
    """
    if USE_PDL:
        gdc_launch_dependents()
        # The L1 cache may be older than the kernel before the previous one.
        tl.inline_asm_elementwise("fence.acq_rel.gpu;", "=r", [], tl.int32, False, 1)


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr) -> None:
    """Wait for the previous kernel's writes, after `pdl_run_beside`."""
    if USE_PDL:
        gdc_wait()


@triton.jit
def pdl_trigger(USE_PDL: tl.constexpr) -> None:
    """Launch the next kernel before this one's wait, if it reads only a plan before its own."""
    if USE_PDL:
        gdc_launch_dependents()


@triton.jit
def prefetch_to_l2(ptrs, sizes) -> None:
    """Prefetch `sizes` bytes at each pointer into L2, both multiples of 16; one pointer a thread.

    It is safe before `pdl_wait_and_trigger`, since all writes pass through L2.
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
def touch_in_l2(ptrs, mask) -> None:
    """Prefetch single elements into L2, at any alignment. It too is safe before the wait."""
    tl.inline_asm_elementwise(
        "{ .reg .pred any; setp.ne.s32 any, $2, 0; mov.b32 $0, 0; @any prefetch.global.L2 [$1]; }",
        "=r,l,r",
        [ptrs.to(tl.int64), mask.to(tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def spacer_kernel() -> None:
    """Do nothing, so that the next kernel may read the previous one's output before its wait."""
