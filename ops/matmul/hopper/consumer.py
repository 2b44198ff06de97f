"""What a group of four warps does with its tiles. While it decodes or adds, others multiply."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from vllm_plugin.ops.matmul.hopper.dequantise import biased_plane, biased_zero, load_groups
from vllm_plugin.ops.matmul.hopper.pipeline import advance, free
from vllm_plugin.ops.matmul.hopper.work_tiles import finish, place_of, round_and_finish, rows_of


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
def _load_block_scales(
    x_scales_ptr, scales_ptr, rows, column, turn, L: gl.constexpr, T: gl.constexpr
):  # fmt: skip
    """For each chunk of a turn. A group's rows of the weight lie in one block or two: gates and
    their partners, or the halves of a wide tile."""
    BLOCKS: gl.constexpr = (L.depth + 127) // 128
    OTHER: gl.constexpr = 128 if T.wide and L.activation is None else 8
    chunks = ()  # type: tuple
    for offset in gl.static_range(T.depth // 128):
        chunk = gl.minimum(turn * (T.depth // 128) + offset, BLOCKS - 1)
        by_row, own, other = (), 1.0, 1.0  # type: tuple, float, float
        for piece in gl.static_range(len(rows)):
            at = rows[piece] * (BLOCKS // L.x_span) + chunk // L.x_span
            by_row += (gl.load(x_scales_ptr + at),)
        if L.group > 0:
            own = gl.load(scales_ptr + chunk + rows_of(column, L) // 128 * BLOCKS)
            other = gl.load(scales_ptr + chunk + rows_of(column + OTHER, L) // 128 * BLOCKS)
        chunks += ((by_row, own, other),)
    return chunks


@gluon.jit
def _multiply_turn(x, weights, zeros, L: gl.constexpr, T: gl.constexpr):
    """Its sums, in one part for each chunk if those are scaled."""
    weights = weights.reshape([T.columns, T.depth])
    if L.x_span > 0 and T.depth > 128:
        parts = ()  # type: tuple
        for chunk in gl.static_range(x.shape[1] // 128):
            left, right = x.slice(128 * chunk, 128, 1), weights.slice(128 * chunk, 128, 1)
            right = right.permute([1, 0])
            parts += (warpgroup_mma(left, right, zeros, use_acc=False, is_async=True),)
        parts = warpgroup_mma_wait(0, deps=parts)
    else:
        part = warpgroup_mma(x, weights.permute([1, 0]), zeros, use_acc=False, is_async=True)
        parts = (warpgroup_mma_wait(0, deps=[part]),)
    return parts


@gluon.jit
def _multiply_fp8(
    ring, work, results, scales_ptr, x_scales_ptr, bias_ptr,
    GROUP: gl.constexpr, L: gl.constexpr, T: gl.constexpr,
):  # fmt: skip
    """The matrix unit keeps only about 14 bits of an FP8 sum, so turns are added outside it."""
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, T.columns, 32])
    DOWN: gl.constexpr = T.rows // 64
    PIECES: gl.constexpr = T.weight_tiles if T.wide else DOWN  # side by side, or one on another
    FIRST_TILE: gl.constexpr = 0 if T.wide else GROUP % T.weight_tiles
    zeros = gl.full([64, T.columns], 0.0, gl.float32, SUMS)
    across = gl.arange(0, T.columns, gl.SliceLayout(0, SUMS))[None, :]
    slot, lap = 0, 0
    for unit in range(gl.program_id(0), work.units, gl.num_programs(0)):
        row, column, first, last = place_of(unit, work, L, T)
        row, column = row + GROUP % T.x_tiles * T.rows, column + FIRST_TILE * T.columns
        down = row + gl.arange(0, 64, gl.SliceLayout(1, SUMS))[:, None]
        rows, totals = (), (zeros,) * PIECES  # type: tuple, tuple
        for piece in gl.static_range(DOWN):
            rows += (gl.minimum(down + 64 * piece, work.rows - 1),)
        if L.x_span > 0:
            ahead = _load_block_scales(x_scales_ptr, scales_ptr, rows, column, first, L, T)
        for turn in range(first, last):
            if L.x_span > 0:
                scales = ahead
                ahead = _load_block_scales(x_scales_ptr, scales_ptr, rows, column, turn + 1, L, T)
            mbarrier.wait(ring.filled.index(slot), lap)
            x = ring.x.index(slot * T.x_tiles + GROUP % T.x_tiles)
            sums = ()  # type: tuple
            for piece in gl.static_range(PIECES):
                weights = ring.weights.index(slot * T.weight_tiles + FIRST_TILE + piece // DOWN)
                parts = _multiply_turn(x.slice(piece % DOWN * 64, 64), weights, zeros, L, T)
                if piece == PIECES - 1:
                    free(ring, slot)
                total = totals[piece]
                for chunk in gl.static_range(len(parts)):
                    part = parts[chunk]
                    if L.x_span > 0:
                        by_row, own, other = scales[chunk]
                        scale = by_row[piece % DOWN]
                        in_other = piece >= DOWN if L.activation is None else across & 8 != 0
                        part *= gl.where(in_other, scale * other, scale * own)
                    total += part
                if T.wide and piece == 0:
                    # Both pass at once. They keep the sum before the next product, whose registers
                    # would otherwise be needed beside this one's.
                    total = warpgroup_mma_wait(0, deps=[total])
                    mbarrier.wait(ring.filled.index(slot), lap)
                sums += (total,)
            totals = sums
            slot, lap = advance(slot, lap, T)

        scaled = ()  # type: tuple
        for piece in gl.static_range(PIECES):
            total, start = totals[piece], column + piece // DOWN * T.columns
            if L.group == 0:
                if piece % DOWN == 0:
                    by_column = gl.load(scales_ptr + rows_of(start + across, L))
                total *= by_column
            if L.x_span == 0:
                total *= gl.load(x_scales_ptr + rows[piece % DOWN])
            if results.out_scales_ptr is not None:
                scaled += (total,)
            else:
                number, top = GROUP * PIECES + piece, row + piece % DOWN * 64
                finish(total, unit, number, top, start, work, results, bias_ptr, L, T)
        if results.out_scales_ptr is not None:
            round_and_finish(scaled, row, column, work, results, bias_ptr, L)


@gluon.jit
def multiply(
    ring, work, results, scales_ptr, more_ptr, bias_ptr,
    GROUP: gl.constexpr, L: gl.constexpr, T: gl.constexpr,
):  # fmt: skip
    if L.kind == "fp8":
        _multiply_fp8(ring, work, results, scales_ptr, more_ptr, bias_ptr, GROUP, L, T)
    else:
        _multiply_int4(ring, work, results, scales_ptr, more_ptr, bias_ptr, GROUP, L, T)
