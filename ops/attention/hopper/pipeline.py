"""Shared-memory slots that one group of warps fills and others read.

Both sides count their uses from 0. Use n takes slot n % slots. Slots are freed through the chip's
numbered barriers, which count warps, so that a group need not meet first.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

GROUP_THREADS = gl.constexpr(128)
GROUP_ROWS = gl.constexpr(64)  # the matrix unit's
_FIRST_BARRIER = gl.constexpr(8)  # of 16; Triton's own are the lowest


class Ring(NamedTuple):
    filled: Any  # a barrier for each slot
    first_freed: Any  # the numbered barrier of slot 0
    threads: Any  # of the filling group and the reading ones


@gluon.jit
def make_ring(
    NUMBER: gl.constexpr, SLOTS: gl.constexpr, FILLERS: gl.constexpr, READERS: gl.constexpr
):  # fmt: skip
    """Up to four rings of one or two slots. A group counts as one filler, but as GROUP_THREADS for
    its copies."""
    filled = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(filled.index(slot), FILLERS)
    return Ring(filled, _FIRST_BARRIER + 2 * NUMBER, (1 + READERS) * GROUP_THREADS)


@gluon.jit
def make_tiles(dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, SIZE: gl.constexpr):
    """In the layout that the matrix unit reads."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=2)
    return gl.allocate_shared_memory(dtype, [COUNT, ROWS, SIZE], LAYOUT)


@gluon.jit
def slot_of(ring, use):
    return use & (ring.filled.shape[0] - 1)


@gluon.jit
def _at_freed(ring, use, PTX: gl.constexpr):
    arguments = [ring.first_freed + slot_of(ring, use), ring.threads]
    gl.inline_asm_elementwise(PTX, "=r,r,r", arguments, gl.int32, False, 1)


@gluon.jit
def free(ring, use):
    _at_freed(ring, use, "bar.arrive $1, $2;")


@gluon.jit
def wait_until_free(ring, use):
    if use >= ring.filled.shape[0]:
        _at_freed(ring, use, "bar.sync $1, $2;")


@gluon.jit
def fill(ring, use):
    tl.debug_barrier()  # One thread arrives for its group.
    mbarrier.arrive(ring.filled.index(slot_of(ring, use)))


@gluon.jit
def fill_once_copied(ring, use):
    async_copy.mbarrier_arrive(ring.filled.index(slot_of(ring, use)), increment_count=False)


@gluon.jit
def wait_until_filled(ring, use):
    lap = ((use & ring.filled.shape[0]) != 0).to(gl.int32)
    mbarrier.wait(ring.filled.index(slot_of(ring, use)), lap)
