"""Hopper's persistent, warp-specialised matmul for an M above 8, dense or of experts.

One producer warp loads by TMA, and up to three consumer warpgroups multiply.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_plugin.ops.matmul.hopper.consumer import consume
from vllm_plugin.ops.matmul.hopper.pipeline import (
    copy_weights,
    make_pipeline,
    prefetch_scales,
    produce,
)
from vllm_plugin.ops.matmul.hopper.work_tiles import Results, Work, locate_tile
from vllm_plugin.ops.pdl import pdl_wait_and_trigger


@gluon.jit(do_not_specialize=["M", "splits", "work_tiles"])
def persistent_matmul_kernel(
    x_desc, weight_desc, scales_ptr, aux_ptr, bias_ptr, out_ptr, out_scales_ptr,
    partials_ptr, semaphores_ptr, tiles_ptr, order_ptr, M, out_stride, splits, work_tiles,
    L: gl.constexpr, T: gl.constexpr, USE_PDL: gl.constexpr,
):  # fmt: skip
    """Compute every work tile that falls to this program.

    `aux_ptr` has a four-bit weight's zero points or row scales, or the scales of x, which is
    quantised as an eight-bit weight is. For experts, `tiles_ptr` has the number of M tiles and then
    their records, and K is not split. A plain weight has no scales.
    """
    pipe = make_pipeline(x_desc, weight_desc, T)
    if L.experts > 0:
        pdl_wait_and_trigger(USE_PDL)
        m_tiles, preloaded = gl.load(tiles_ptr), gl.to_tensor(0)
        work_tiles = m_tiles * gl.cdiv(L.weight_rows, T.block_n * T.n_tiles)
        work = Work(m_tiles * (T.block_m * T.m_tiles), splits, work_tiles, tiles_ptr + 1)
    else:
        work = Work(M, splits, work_tiles, None)
        _, n_start, first, last = locate_tile(gl.program_id(0), work, L, T)
        preloaded = gl.minimum(last - first, T.stages)
        for stage in range(preloaded):
            copy_weights(x_desc, weight_desc, pipe, stage, n_start, first + stage, T)
        if scales_ptr is not None:
            prefetch_scales(scales_ptr, aux_ptr, 0, n_start, first, last, 4, L, T)
        pdl_wait_and_trigger(USE_PDL)

    results = Results(out_ptr, out_stride, out_scales_ptr, partials_ptr, semaphores_ptr, order_ptr)
    GROUPS: gl.constexpr = T.m_tiles * (1 if T.wide else T.n_tiles)
    ALL: gl.constexpr = (GROUPS + 1) * T.registers
    # With fewer than 32, the producer spills.
    REGISTERS: gl.constexpr = (ALL - 32) // GROUPS // 8 * 8
    PRODUCER_REGISTERS: gl.constexpr = min(ALL - GROUPS * REGISTERS, 40)
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (consume, (pipe, work, results, scales_ptr, aux_ptr, bias_ptr, 0, L, T)),
                (produce, (x_desc, weight_desc, pipe, work, scales_ptr, aux_ptr, preloaded, L, T)),
            ],
            [1],
            [PRODUCER_REGISTERS],
        )
    elif GROUPS == 2:
        gl.warp_specialize(
            [
                (consume, (pipe, work, results, scales_ptr, aux_ptr, bias_ptr, 0, L, T)),
                (consume, (pipe, work, results, scales_ptr, aux_ptr, bias_ptr, 1, L, T)),
                (produce, (x_desc, weight_desc, pipe, work, scales_ptr, aux_ptr, preloaded, L, T)),
            ],
            [4, 1],
            [REGISTERS, PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (pipe, work, results, scales_ptr, aux_ptr, bias_ptr, 0, L, T)),
                (consume, (pipe, work, results, scales_ptr, aux_ptr, bias_ptr, 1, L, T)),
                (consume, (pipe, work, results, scales_ptr, aux_ptr, bias_ptr, 2, L, T)),
                (produce, (x_desc, weight_desc, pipe, work, scales_ptr, aux_ptr, preloaded, L, T)),
            ],
            [4, 4, 1],
            [REGISTERS, REGISTERS, PRODUCER_REGISTERS],
        )
