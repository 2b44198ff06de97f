"""What a group of four warps does with its tiles. While it decodes or adds, others multiply."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from vllm_plugin.ops.quantised.hopper.operands import biased_plane, biased_zero, load_groups
from vllm_plugin.ops.quantised.hopper.ring import advance, free
from vllm_plugin.ops.quantised.hopper.units import finish, place_of, rows_of


@gluon.jit
def _multiply_int4(
    ring, work, results, scales_ptr, zeros_ptr, bias_ptr,
    GROUP: gl.constexpr, L: gl.constexpr, T: gl.constexpr,
):  # fmt: skip
    """The weight is the left operand, which may come from registers."""
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, T.rows, 16])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    slot, lap = 0, 0
    for unit in range(gl.program_id(0), work.units, gl.num_programs(0)):
        row, column, first, last = place_of(unit, work, L, T)
        column += GROUP * 64
        index = column + gl.arange(0, 64, gl.SliceLayout(1, LEFT))[:, None]
        scale_row = rows_of(index, L) * L.groups
        next_groups = load_groups(scales_ptr, zeros_ptr, scale_row, first, L)
        total = gl.full([64, T.rows], 0.0, gl.float32, SUMS)
        for turn in range(first, last):
            groups = next_groups
            next_groups = load_groups(scales_ptr, zeros_ptr, scale_row, turn + 1, L)
            mbarrier.wait(ring.filled.index(slot), lap)
            words = ring.weights.index(slot * T.weight_tiles + GROUP).reshape([64, 32]).load(LEFT)
            summing = total
            for plane in gl.static_range(4):
                group = groups[plane * len(groups) // 4]
                x = ring.x.index(slot).slice(32 * plane, 32, 1).permute([1, 0])
                codes = biased_plane(words, plane, x.dtype) - biased_zero(group, x.dtype)
                summing = warpgroup_mma(codes * group[0].to(x.dtype), x, summing, is_async=True)
            total = warpgroup_mma_wait(0, deps=[summing])
            free(ring, slot)
            slot, lap = advance(slot, lap, T)
        finish(total, unit, GROUP, row, column, work, results, bias_ptr, L, T)


@gluon.jit
def _load_block_scales(x_scales_ptr, scales_ptr, rows, column, turn, L: gl.constexpr):
    """A tile lies in one block of the weight, or in one of gates and one of partners."""
    turn = gl.minimum(turn, L.groups - 1)
    block = rows_of(column, L) // 128
    partner = rows_of(column + 8, L) // 128
    by_row = ()  # type: tuple
    for piece in gl.static_range(len(rows)):
        by_row += (gl.load(x_scales_ptr + (rows[piece] * L.groups + turn)),)
    scales_ptr += turn
    return by_row, gl.load(scales_ptr + block * L.groups), gl.load(scales_ptr + partner * L.groups)


@gluon.jit
def _multiply_fp8(
    ring, work, results, scales_ptr, x_scales_ptr, bias_ptr,
    GROUP: gl.constexpr, L: gl.constexpr, T: gl.constexpr,
):  # fmt: skip
    """The matrix unit keeps only about 14 bits of an FP8 sum, so turns are added outside it."""
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, T.columns, 32])
    PIECES: gl.constexpr = T.rows // 64
    zeros = gl.full([64, T.columns], 0.0, gl.float32, SUMS)
    across = gl.arange(0, T.columns, gl.SliceLayout(0, SUMS))[None, :]
    is_partner = False if L.activation is None else across & 8 != 0
    slot, lap = 0, 0
    for unit in range(gl.program_id(0), work.units, gl.num_programs(0)):
        row, column, first, last = place_of(unit, work, L, T)
        row, column = row + GROUP % T.x_tiles * T.rows, column + GROUP % T.weight_tiles * T.columns
        down = row + gl.arange(0, 64, gl.SliceLayout(1, SUMS))[:, None]
        rows, totals = (), (zeros,) * PIECES  # type: tuple, tuple
        for piece in gl.static_range(PIECES):
            rows += (gl.minimum(down + 64 * piece, work.rows - 1),)
        if L.group > 0:
            ahead = _load_block_scales(x_scales_ptr, scales_ptr, rows, column, first, L)
        for turn in range(first, last):
            if L.group > 0:
                by_row, block, partner = ahead
                ahead = _load_block_scales(x_scales_ptr, scales_ptr, rows, column, turn + 1, L)
            mbarrier.wait(ring.filled.index(slot), lap)
            x = ring.x.index(slot * T.x_tiles + GROUP % T.x_tiles)
            weights = ring.weights.index(slot * T.weight_tiles + GROUP % T.weight_tiles)
            weights = weights.reshape([T.columns, T.depth]).permute([1, 0])
            sums = ()  # type: tuple
            for piece in gl.static_range(PIECES):
                left = x.slice(64 * piece, 64)
                part = warpgroup_mma(left, weights, zeros, use_acc=False, is_async=True)
                part = warpgroup_mma_wait(0, deps=[part])
                if piece == PIECES - 1:
                    free(ring, slot)
                if L.group > 0:
                    part *= gl.where(is_partner, by_row[piece] * partner, by_row[piece] * block)
                sums += (totals[piece] + part,)
            totals = sums
            slot, lap = advance(slot, lap, T)

        if L.group == 0:
            by_column = gl.load(scales_ptr + rows_of(column + across, L))
        for piece in gl.static_range(PIECES):
            total = totals[piece]
            if L.group == 0:
                total = total * by_column * gl.load(x_scales_ptr + rows[piece])
            number, top = GROUP * PIECES + piece, row + 64 * piece
            finish(total, unit, number, top, column, work, results, bias_ptr, L, T)


@gluon.jit
def multiply(
    ring, work, results, scales_ptr, more_ptr, bias_ptr,
    GROUP: gl.constexpr, L: gl.constexpr, T: gl.constexpr,
):  # fmt: skip
    if L.kind == "fp8":
        _multiply_fp8(ring, work, results, scales_ptr, more_ptr, bias_ptr, GROUP, L, T)
    else:
        _multiply_int4(ring, work, results, scales_ptr, more_ptr, bias_ptr, GROUP, L, T)
