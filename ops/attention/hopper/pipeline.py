"""Multi-stage pipelines in shared memory, from a producer warp group to its consumers.

Both sides count their steps from 0, and step n uses stage n % stages. A stage's full barrier is an
mbarrier. Its empty barrier is a named barrier, which counts warps, so that a warp group need not
synchronise before it releases the stage.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

WARP_GROUP_THREADS = gl.constexpr(128)
WGMMA_M = gl.constexpr(64)  # the rows of a warp group's tensor-core matmul
_FIRST_BARRIER = gl.constexpr(8)  # of 16; Triton's own are the lowest


class Pipeline(NamedTuple):
    """The full and empty barriers of a pipeline's stages."""

    full: Any  # an mbarrier for each stage
    first_empty: Any  # the named barrier of stage 0
    threads: Any  # of the producer and the consumers together


@gluon.jit
def make_pipeline(
    ID: gl.constexpr, STAGES: gl.constexpr, ARRIVALS: gl.constexpr, CONSUMERS: gl.constexpr
):  # fmt: skip
    """Initialise pipeline ID, of at most four, with one or two stages.

    ARRIVALS fill a stage: `producer_commit` counts as one, and `producer_commit_async` as
    WARP_GROUP_THREADS.
    """
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), ARRIVALS)
    return Pipeline(full, _FIRST_BARRIER + 2 * ID, (1 + CONSUMERS) * WARP_GROUP_THREADS)


@gluon.jit
def allocate_tiles(
    dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, SIZE: gl.constexpr
):
    """Allocate COUNT tiles of shared memory, in the swizzled layout that the tensor cores read."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(min(128, 2 * SIZE), 16, rank=2)
    return gl.allocate_shared_memory(dtype, [COUNT, ROWS, SIZE], LAYOUT)


@gluon.jit
def stage_of(pipe, step):
    return step & (pipe.full.shape[0] - 1)


@gluon.jit
def _empty_barrier_op(pipe, step, PTX: gl.constexpr):
    arguments = [pipe.first_empty + stage_of(pipe, step), pipe.threads]
    gl.inline_asm_elementwise(PTX, "=r,r,r", arguments, gl.int32, False, 1)


@gluon.jit
def consumer_release(pipe, step):
    """Mark the step's stage as empty, for this consumer."""
    _empty_barrier_op(pipe, step, "bar.arrive $1, $2;")


@gluon.jit
def producer_acquire(pipe, step):
    """Wait until every consumer has released the step's stage."""
    if step >= pipe.full.shape[0]:
        _empty_barrier_op(pipe, step, "bar.sync $1, $2;")


@gluon.jit
def producer_commit(pipe, step):
    """Arrive at the stage's full barrier, once for the warp group."""
    tl.debug_barrier()  # One thread arrives for its warp group.
    mbarrier.arrive(pipe.full.index(stage_of(pipe, step)))


@gluon.jit
def producer_commit_async(pipe, step):
    """Make each thread arrive at the stage's full barrier when its cp.async copies complete."""
    async_copy.mbarrier_arrive(pipe.full.index(stage_of(pipe, step)), increment_count=False)


@gluon.jit
def consumer_wait(pipe, step):
    """Wait until the step's stage is full."""
    phase = ((step & pipe.full.shape[0]) != 0).to(gl.int32)
    mbarrier.wait(pipe.full.index(stage_of(pipe, step)), phase)
