"""The persistent kernel's stages in shared memory, and the producer warp that fills them by TMA."""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from vllm_plugin.ops.gluon_copies import tma_load
from vllm_plugin.ops.matmul.hopper.scales import prefetch_groups
from vllm_plugin.ops.matmul.hopper.work_tiles import locate_rows, locate_tile, weight_rows_of


class Pipeline(NamedTuple):
    x: Any
    weights: Any
    full: Any  # an mbarrier for each stage
    empty: Any


@gluon.jit
def make_pipeline(x_desc, weight_desc, T: gl.constexpr):
    STAGES: gl.constexpr = T.stages
    x = gl.allocate_shared_memory(
        x_desc.dtype, [STAGES * T.m_tiles, T.block_m, T.block_k], x_desc.layout
    )
    weights = gl.allocate_shared_memory(
        weight_desc.dtype,
        [STAGES * T.n_tiles, T.block_n // 16, 2, 8, weight_desc.block_shape[3]],
        weight_desc.layout,
    )
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 1)
        mbarrier.init(empty.index(stage), T.m_tiles * (1 if T.wide else T.n_tiles))
    fence_async_shared()
    return Pipeline(x, weights, full, empty)


@gluon.jit
def advance(stage, phase, T: gl.constexpr):
    """Return the next stage and its phase."""
    wraps = stage == T.stages - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def stage_before(stage, T: gl.constexpr):
    """Return the previous stage.

    A loop cannot keep it in a variable that starts as `stage`: Triton would not carry that one.
    """
    return gl.where(stage == 0, T.stages, stage) - 1


@gluon.jit
def release(pipe, stage):
    """Hand a stage back to the producer."""
    tl.debug_barrier()  # One thread arrives for its warpgroup.
    mbarrier.arrive(pipe.empty.index(stage))


@gluon.jit
def copy_weights(x_desc, weight_desc, pipe, stage, n_start, step, T: gl.constexpr):
    """Start a stage's TMA loads of the weight. The stage is full once x has come too."""
    X_BYTES: gl.constexpr = T.m_tiles * x_desc.block_type.nbytes
    mbarrier.expect(pipe.full.index(stage), X_BYTES + T.n_tiles * weight_desc.block_type.nbytes)
    TILES: gl.constexpr = T.n_tiles
    for tile in gl.static_range(TILES):
        at = [(n_start + tile * T.block_n) // 16, 0, 0, step * weight_desc.block_shape[3]]
        target = pipe.weights.index(stage * TILES + tile)
        tma_load(weight_desc, at, pipe.full.index(stage), target)


@gluon.jit
def prefetch_scales(
    scales_ptr, aux_ptr, expert, n_start, first, last,
    WARPS: gl.constexpr, L: gl.constexpr, T: gl.constexpr,
):  # fmt: skip
    """Prefetch a work tile's scales to L2, a row for each thread of WARPS."""
    thread = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    for base in gl.static_range(0, T.block_n * T.n_tiles, 32 * WARPS):
        row = weight_rows_of(n_start + base + thread, L)
        prefetch_groups(scales_ptr, aux_ptr, expert, row, first, last, L)


@gluon.jit
def produce(
    x_desc, weight_desc, pipe, work, scales_ptr, aux_ptr, preloaded,
    L: gl.constexpr, T: gl.constexpr,
):  # fmt: skip
    """Load every K step of this program. The first `preloaded` have their weights on the way."""
    TILES: gl.constexpr = T.m_tiles
    stage, phase = 0, 1
    for work_tile in range(gl.program_id(0), work.work_tiles, gl.num_programs(0)):
        m_start, n_start, first, last = locate_tile(work_tile, work, L, T)
        if L.experts > 0:
            m_start, rows = locate_rows(m_start, work, L, T)
            prefetch_scales(scales_ptr, aux_ptr, rows.expert, n_start, first, last, 1, L, T)
            # Each 16 of a gated tile advance 8 rows, so an expert's rows count twice.
            n_start += rows.expert * (L.weight_rows if L.activation is None else 2 * L.weight_rows)
        for step in range(first, last):
            if preloaded <= 0:
                mbarrier.wait(pipe.empty.index(stage), phase)
                copy_weights(x_desc, weight_desc, pipe, stage, n_start, step, T)
            for tile in gl.static_range(TILES):
                at = [m_start + tile * T.block_m, step * T.block_k]
                target = pipe.x.index(stage * TILES + tile)
                tma_load(x_desc, at, pipe.full.index(stage), target)
            preloaded -= 1
            stage, phase = advance(stage, phase, T)
