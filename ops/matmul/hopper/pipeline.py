"""Turns of x and of the weight in shared memory, and the warp that fills them by TMA."""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from vllm_plugin.ops.gluon_copies import tma_load
from vllm_plugin.ops.matmul.hopper.work_tiles import place_of


class Ring(NamedTuple):
    x: Any
    weights: Any
    filled: Any  # a barrier for each slot
    freed: Any


@gluon.jit
def make_ring(x_desc, weight_desc, T: gl.constexpr):
    SLOTS: gl.constexpr = T.slots
    x = gl.allocate_shared_memory(x_desc.dtype, [SLOTS * T.x_tiles, T.rows, T.depth], x_desc.layout)
    weights = gl.allocate_shared_memory(
        weight_desc.dtype,
        [SLOTS * T.weight_tiles, T.columns // 16, 2, 8, weight_desc.block_shape[3]],
        weight_desc.layout,
    )
    filled = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(filled.index(slot), 1)
        mbarrier.init(freed.index(slot), T.x_tiles * (1 if T.wide else T.weight_tiles))
    fence_async_shared()
    return Ring(x, weights, filled, freed)


@gluon.jit
def advance(slot, lap, T: gl.constexpr):
    wraps = slot == T.slots - 1
    return gl.where(wraps, 0, slot + 1), lap ^ wraps.to(gl.int32)


@gluon.jit
def free(ring, slot):
    tl.debug_barrier()  # One thread arrives for its group.
    mbarrier.arrive(ring.freed.index(slot))


@gluon.jit
def copy_weights(x_desc, weight_desc, ring, slot, column, turn, T: gl.constexpr):
    """This opens the slot, which is filled once x has come too."""
    X_BYTES: gl.constexpr = T.x_tiles * x_desc.block_type.nbytes
    mbarrier.expect(
        ring.filled.index(slot), X_BYTES + T.weight_tiles * weight_desc.block_type.nbytes
    )
    TILES: gl.constexpr = T.weight_tiles
    for tile in gl.static_range(TILES):
        at = [(column + tile * T.columns) // 16, 0, 0, turn * weight_desc.block_shape[3]]
        target = ring.weights.index(slot * TILES + tile)
        tma_load(weight_desc, at, ring.filled.index(slot), target)


@gluon.jit
def load_units(x_desc, weight_desc, ring, work, opened, L: gl.constexpr, T: gl.constexpr):
    """The first `opened` turns have their weights on the way."""
    TILES: gl.constexpr = T.x_tiles
    slot, lap = 0, 1
    for unit in range(gl.program_id(0), work.units, gl.num_programs(0)):
        row, column, first, last = place_of(unit, work, L, T)
        for turn in range(first, last):
            if opened <= 0:
                mbarrier.wait(ring.freed.index(slot), lap)
                copy_weights(x_desc, weight_desc, ring, slot, column, turn, T)
            for tile in gl.static_range(TILES):
                at = [row + tile * T.rows, turn * T.depth]
                target = ring.x.index(slot * TILES + tile)
                tma_load(x_desc, at, ring.filled.index(slot), target)
            opened -= 1
            slot, lap = advance(slot, lap, T)
