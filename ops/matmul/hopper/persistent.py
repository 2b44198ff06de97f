"""More than 8 rows. Programs stay resident; one warp loads, and up to three groups multiply."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_plugin.ops.matmul.hopper.consumer import multiply
from vllm_plugin.ops.matmul.hopper.pipeline import copy_weights, load_units, make_ring
from vllm_plugin.ops.matmul.hopper.work_tiles import Results, Work, place_of, rows_of
from vllm_plugin.ops.pdl import follow_previous_kernel


@gluon.jit
def _ask_into_l2(ptrs):
    PTX: gl.constexpr = "{ prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
    gl.inline_asm_elementwise(PTX, "=r,l", [ptrs.to(gl.int64)], gl.int32, False, 1)


@gluon.jit
def _prefetch_scales(scales_ptr, zeros_ptr, column, first, last, L: gl.constexpr, T: gl.constexpr):
    """They are loaded one turn ahead, which is too little to hide a read of memory."""
    EACH: gl.constexpr = 128 // L.group if L.group > 0 else 0
    COLUMNS: gl.constexpr = T.columns * T.weight_tiles
    thread = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    for base in gl.static_range(0, COLUMNS, 128):
        row = rows_of(column + base + thread, L) // L.scale_rows
        for group in range(first * EACH, gl.maximum(gl.minimum(last * EACH, L.groups), 1), 16):
            _ask_into_l2(scales_ptr + row * L.groups + group)
            if L.kind == "int4" and zeros_ptr is not None:
                _ask_into_l2(zeros_ptr + row * L.groups + group)


@gluon.jit(do_not_specialize=["num_rows", "splits", "units"])
def quantised_many_rows_kernel(
    x_desc, weight_desc, scales_ptr, more_ptr, bias_ptr, out_ptr, out_scales_ptr,
    parts_ptr, arrivals_ptr, num_rows, out_stride, splits, units,
    L: gl.constexpr, T: gl.constexpr, DEPENDENT: gl.constexpr,
):  # fmt: skip
    """`more_ptr` has INT4's zero points, or the scales of x, which is FP8 where the weight is."""
    ring, work = make_ring(x_desc, weight_desc, T), Work(num_rows, splits, units)
    _, column, first, last = place_of(gl.program_id(0), work, L, T)
    opened = gl.minimum(last - first, T.slots)
    for slot in range(opened):
        copy_weights(x_desc, weight_desc, ring, slot, column, first + slot, T)
    _prefetch_scales(scales_ptr, more_ptr, column, first, last, L, T)
    follow_previous_kernel(DEPENDENT)

    results = Results(out_ptr, out_stride, out_scales_ptr, parts_ptr, arrivals_ptr)
    GROUPS: gl.constexpr = T.x_tiles * (1 if T.wide else T.weight_tiles)
    ALL: gl.constexpr = (GROUPS + 1) * T.registers
    # With fewer than 32, the loader spills.
    REGISTERS: gl.constexpr = (ALL - 32) // GROUPS // 8 * 8
    LOADER_REGISTERS: gl.constexpr = min(ALL - GROUPS * REGISTERS, 40)
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (multiply, (ring, work, results, scales_ptr, more_ptr, bias_ptr, 0, L, T)),
                (load_units, (x_desc, weight_desc, ring, work, opened, L, T)),
            ],
            [1],
            [LOADER_REGISTERS],
        )
    elif GROUPS == 2:
        gl.warp_specialize(
            [
                (multiply, (ring, work, results, scales_ptr, more_ptr, bias_ptr, 0, L, T)),
                (multiply, (ring, work, results, scales_ptr, more_ptr, bias_ptr, 1, L, T)),
                (load_units, (x_desc, weight_desc, ring, work, opened, L, T)),
            ],
            [4, 1],
            [REGISTERS, LOADER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (multiply, (ring, work, results, scales_ptr, more_ptr, bias_ptr, 0, L, T)),
                (multiply, (ring, work, results, scales_ptr, more_ptr, bias_ptr, 1, L, T)),
                (multiply, (ring, work, results, scales_ptr, more_ptr, bias_ptr, 2, L, T)),
                (load_units, (x_desc, weight_desc, ring, work, opened, L, T)),
            ],
            [4, 4, 1],
            [REGISTERS, REGISTERS, LOADER_REGISTERS],
        )
