"""Hopper's persistent, warp-specialised matmul for an M above 8.

One producer warp loads by TMA, and up to three consumer warpgroups multiply.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_plugin.ops.matmul.hopper.consumer import consume
from vllm_plugin.ops.matmul.hopper.pipeline import copy_weights, make_pipeline, produce
from vllm_plugin.ops.matmul.hopper.work_tiles import Results, Work, locate_tile, weight_rows_of
from vllm_plugin.ops.pdl import pdl_wait_and_trigger


@gluon.jit
def _prefetch_line(ptrs):
    PTX: gl.constexpr = "{ prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
    gl.inline_asm_elementwise(PTX, "=r,l", [ptrs.to(gl.int64)], gl.int32, False, 1)


@gluon.jit
def _prefetch_scales(scales_ptr, zeros_ptr, n_start, first, last, L: gl.constexpr, T: gl.constexpr):
    """Prefetch scales to L2. Loading them one K step ahead is too late to hide a memory read."""
    EACH: gl.constexpr = 128 // L.group if L.group > 0 else 0
    BLOCK_N: gl.constexpr = T.block_n * T.n_tiles
    thread = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    for base in gl.static_range(0, BLOCK_N, 128):
        row = weight_rows_of(n_start + base + thread, L) // L.scale_rows
        for group in range(first * EACH, gl.maximum(gl.minimum(last * EACH, L.groups), 1), 16):
            _prefetch_line(scales_ptr + row * L.groups + group)
            if not L.fp8 and zeros_ptr is not None:
                _prefetch_line(zeros_ptr + row * L.groups + group)


@gluon.jit(do_not_specialize=["M", "splits", "work_tiles"])
def quantised_persistent_kernel(
    x_desc, weight_desc, scales_ptr, aux_ptr, bias_ptr, out_ptr, out_scales_ptr,
    partials_ptr, semaphores_ptr, M, out_stride, splits, work_tiles,
    L: gl.constexpr, T: gl.constexpr, USE_PDL: gl.constexpr,
):  # fmt: skip
    """Compute every work tile that falls to this program.

    `aux_ptr` has INT4's zero points, or the scales of x, which is FP8 where the weight is.
    """
    pipe, work = make_pipeline(x_desc, weight_desc, T), Work(M, splits, work_tiles)
    _, n_start, first, last = locate_tile(gl.program_id(0), work, L, T)
    preloaded = gl.minimum(last - first, T.stages)
    for stage in range(preloaded):
        copy_weights(x_desc, weight_desc, pipe, stage, n_start, first + stage, T)
    _prefetch_scales(scales_ptr, aux_ptr, n_start, first, last, L, T)
    pdl_wait_and_trigger(USE_PDL)

    results = Results(out_ptr, out_stride, out_scales_ptr, partials_ptr, semaphores_ptr)
    GROUPS: gl.constexpr = T.m_tiles * (1 if T.wide else T.n_tiles)
    ALL: gl.constexpr = (GROUPS + 1) * T.registers
    # With fewer than 32, the producer spills.
    REGISTERS: gl.constexpr = (ALL - 32) // GROUPS // 8 * 8
    PRODUCER_REGISTERS: gl.constexpr = min(ALL - GROUPS * REGISTERS, 40)
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (consume, (pipe, work, results, scales_ptr, aux_ptr, bias_ptr, 0, L, T)),
                (produce, (x_desc, weight_desc, pipe, work, preloaded, L, T)),
            ],
            [1],
            [PRODUCER_REGISTERS],
        )
    elif GROUPS == 2:
        gl.warp_specialize(
            [
                (consume, (pipe, work, results, scales_ptr, aux_ptr, bias_ptr, 0, L, T)),
                (consume, (pipe, work, results, scales_ptr, aux_ptr, bias_ptr, 1, L, T)),
                (produce, (x_desc, weight_desc, pipe, work, preloaded, L, T)),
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
                (produce, (x_desc, weight_desc, pipe, work, preloaded, L, T)),
            ],
            [4, 4, 1],
            [REGISTERS, REGISTERS, PRODUCER_REGISTERS],
        )
