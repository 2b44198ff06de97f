"""Shared-memory slots that one group of warps fills and others read.

Both sides count their uses from 0. Use n takes slot n % slots.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

GROUP_THREADS = gl.constexpr(128)
GROUP_ROWS = gl.constexpr(64)  # the matrix unit's


class Ring(NamedTuple):
    filled: Any  # a barrier for each slot
    freed: Any


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def make_ring(SLOTS: gl.constexpr, FILLERS: gl.constexpr, READERS: gl.constexpr):
    """A group counts as one, but as GROUP_THREADS for its copies."""
    return Ring(make_barriers(SLOTS, FILLERS), make_barriers(SLOTS, READERS))


@gluon.jit
def make_tiles(dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, SIZE: gl.constexpr):
    """In the layout that the matrix unit reads."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=2)
    return gl.allocate_shared_memory(dtype, [COUNT, ROWS, SIZE], LAYOUT)


@gluon.jit
def slot_of(ring, use):
    return use & (ring.filled.shape[0] - 1)


@gluon.jit
def _lap(ring, use):
    return ((use & ring.filled.shape[0]) != 0).to(gl.int32)


@gluon.jit
def wait_until_free(ring, use):
    mbarrier.wait(ring.freed.index(slot_of(ring, use)), _lap(ring, use) ^ 1)


@gluon.jit
def wait_until_filled(ring, use):
    mbarrier.wait(ring.filled.index(slot_of(ring, use)), _lap(ring, use))


@gluon.jit
def _arrive_together(barrier):
    tl.debug_barrier()  # One thread arrives for its group.
    mbarrier.arrive(barrier)


@gluon.jit
def fill(ring, use):
    _arrive_together(ring.filled.index(slot_of(ring, use)))


@gluon.jit
def fill_once_copied(ring, use):
    async_copy.mbarrier_arrive(ring.filled.index(slot_of(ring, use)), increment_count=False)


@gluon.jit
def free(ring, use):
    _arrive_together(ring.freed.index(slot_of(ring, use)))
