"""The persistent kernel's consumer warpgroups. While one dequantises or adds, others multiply."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from vllm_plugin.ops.matmul.hopper.pipeline import advance, release, stage_before
from vllm_plugin.ops.matmul.hopper.scales import load_groups, load_row_scales
from vllm_plugin.ops.matmul.hopper.work_tiles import (
    finish_tile,
    locate_rows,
    locate_tile,
    quantise_and_store,
    weight_rows_of,
    with_result_rows,
)


@gluon.jit
def _consume_four_bits(
    pipe, work, results, scales_ptr, aux_ptr, bias_ptr,
    CONSUMER: gl.constexpr, L: gl.constexpr, T: gl.constexpr,
):  # fmt: skip
    """Run the main loop of four-bit codes. The weight is the left operand, from registers."""
    ACC_LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, T.block_m, 16])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, ACC_LAYOUT, 2)
    column = gl.arange(0, 32, gl.SliceLayout(0, LEFT))[None, :]
    stage, phase = 0, 0
    for work_tile in range(gl.program_id(0), work.work_tiles, gl.num_programs(0)):
        m_start, n_start, first, last = locate_tile(work_tile, work, L, T)
        m_start, rows = locate_rows(m_start, work, L, T)
        rows = with_result_rows(rows, m_start, results, 64, T.block_m)
        n_start += CONSUMER * 64
        index = n_start + gl.arange(0, 64, gl.SliceLayout(1, LEFT))[:, None]
        scale_row = weight_rows_of(index, L) * L.groups + rows.expert * L.expert_scales
        next_groups = load_groups(scales_ptr, aux_ptr, scale_row, first, L)
        if L.row_scales:
            acc_index = n_start + gl.arange(0, 64, gl.SliceLayout(1, ACC_LAYOUT))[:, None]
            row_scales = load_row_scales(aux_ptr, rows.expert, weight_rows_of(acc_index, L), L)
        acc = gl.full([64, T.block_m], 0.0, gl.float32, ACC_LAYOUT)
        for step in range(first, last):
            groups = next_groups
            next_groups = load_groups(scales_ptr, aux_ptr, scale_row, step + 1, L)
            mbarrier.wait(pipe.full.index(stage), phase)
            words = pipe.weights.index(stage * T.n_tiles + CONSUMER).reshape([64, 32]).load(LEFT)
            pending = acc
            for plane in gl.static_range(4):
                x = pipe.x.index(stage).slice(32 * plane, 32, 1).permute([1, 0])
                values = L.format.hopper_dequantise(words, column, groups, plane, x.dtype)
                pending = warpgroup_mma(values, x, pending, is_async=True)
            acc = warpgroup_mma_wait(0, deps=[pending])
            release(pipe, stage)
            stage, phase = advance(stage, phase, T)
        if L.row_scales:
            acc *= row_scales
        finish_tile(acc, work_tile, CONSUMER, m_start, n_start, rows, work, results, bias_ptr, L, T)


@gluon.jit
def _load_block_scales(
    x_scales_ptr, scales_ptr, x_rows, n_start, step, L: gl.constexpr, T: gl.constexpr
):  # fmt: skip
    """Load the scales of x and of the weight for each chunk of a K step.

    A consumer's weight rows lie in one block or two: gate and up, or the halves of a wide tile.
    """
    BLOCKS: gl.constexpr = (L.k + 127) // 128
    OTHER: gl.constexpr = 128 if T.wide and L.activation is None else 8
    chunks = ()  # type: tuple
    for offset in gl.static_range(T.block_k // 128):
        chunk = gl.minimum(step * (T.block_k // 128) + offset, BLOCKS - 1)
        by_row, own, other = (), 1.0, 1.0  # type: tuple, float, float
        for piece in gl.static_range(len(x_rows)):
            at = x_rows[piece] * (BLOCKS // L.x_scale_chunks) + chunk // L.x_scale_chunks
            by_row += (gl.load(x_scales_ptr + at),)
        if L.group > 0:
            own = gl.load(scales_ptr + chunk + weight_rows_of(n_start, L) // 128 * BLOCKS)
            other = gl.load(scales_ptr + chunk + weight_rows_of(n_start + OTHER, L) // 128 * BLOCKS)
        chunks += ((by_row, own, other),)
    return chunks


@gluon.jit
def _mma_step(x, weights, zeros, L: gl.constexpr, T: gl.constexpr):
    """Multiply one K step, into one partial sum for each chunk if those are scaled."""
    weights = weights.reshape([T.block_n, T.block_k])
    if L.x_scale_chunks > 0 and T.block_k > 128:
        partials = ()  # type: tuple
        for chunk in gl.static_range(x.shape[1] // 128):
            left, right = x.slice(128 * chunk, 128, 1), weights.slice(128 * chunk, 128, 1)
            right = right.permute([1, 0])
            partials += (warpgroup_mma(left, right, zeros, use_acc=False, is_async=True),)
        partials = warpgroup_mma_wait(0, deps=partials)
    else:
        partial = warpgroup_mma(x, weights.permute([1, 0]), zeros, use_acc=False, is_async=True)
        partials = (warpgroup_mma_wait(0, deps=[partial]),)
    return partials


@gluon.jit
def _consume_fp8(
    pipe, work, results, scales_ptr, x_scales_ptr, bias_ptr,
    CONSUMER: gl.constexpr, L: gl.constexpr, T: gl.constexpr,
):  # fmt: skip
    """Run the FP8 main loop.

    Tensor cores keep only about 14 bits of an FP8 sum, so K steps are added up outside them.
    """
    ACC_LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, T.block_n, 32])
    M_PIECES: gl.constexpr = T.block_m // 64
    PIECES: gl.constexpr = T.n_tiles if T.wide else M_PIECES  # along N, or along M
    FIRST_TILE: gl.constexpr = 0 if T.wide else CONSUMER % T.n_tiles
    gl.static_assert(L.experts == 0 or M_PIECES == 1, "an FP8 tile of experts has 64 rows")
    zeros = gl.full([64, T.block_n], 0.0, gl.float32, ACC_LAYOUT)
    offs_n = gl.arange(0, T.block_n, gl.SliceLayout(0, ACC_LAYOUT))[None, :]
    stage, phase = 0, 0
    for work_tile in range(gl.program_id(0), work.work_tiles, gl.num_programs(0)):
        m_start, n_start, first, last = locate_tile(work_tile, work, L, T)
        m_start, rows = locate_rows(m_start, work, L, T)
        own_ptr = scales_ptr + rows.expert * L.expert_scales
        m_start += CONSUMER % T.m_tiles * T.block_m
        n_start += FIRST_TILE * T.block_n
        rows = with_result_rows(rows, m_start, results, T.block_n, 64)
        offs_m = m_start + gl.arange(0, 64, gl.SliceLayout(1, ACC_LAYOUT))[:, None]
        x_rows, accs = (), (zeros,) * PIECES  # type: tuple, tuple
        for piece in gl.static_range(M_PIECES):
            x_rows += (gl.minimum(offs_m + 64 * piece, rows.end - 1),)
        if L.x_scale_chunks > 0:
            next_scales = _load_block_scales(x_scales_ptr, own_ptr, x_rows, n_start, first, L, T)
        for step in range(first, last):
            if L.x_scale_chunks > 0:
                scales = next_scales
                next_scales = _load_block_scales(
                    x_scales_ptr, own_ptr, x_rows, n_start, step + 1, L, T
                )
            mbarrier.wait(pipe.full.index(stage), phase)
            x = pipe.x.index(stage * T.m_tiles + CONSUMER % T.m_tiles)
            sums = ()  # type: tuple
            for piece in gl.static_range(PIECES):
                weights = pipe.weights.index(stage * T.n_tiles + FIRST_TILE + piece // M_PIECES)
                partials = _mma_step(x.slice(piece % M_PIECES * 64, 64), weights, zeros, L, T)
                if piece == PIECES - 1:
                    release(pipe, stage)
                acc = accs[piece]
                for chunk in gl.static_range(len(partials)):
                    partial = partials[chunk]
                    if L.x_scale_chunks > 0:
                        by_row, own, other = scales[chunk]
                        scale = by_row[piece % M_PIECES]
                        in_other = piece >= M_PIECES if L.activation is None else offs_n & 8 != 0
                        partial *= gl.where(in_other, scale * other, scale * own)
                    acc += partial
                if T.wide and piece == 0:
                    # Both pass at once. They keep the sum before the next MMA, whose registers
                    # would otherwise be needed beside this one's.
                    acc = warpgroup_mma_wait(0, deps=[acc])
                    mbarrier.wait(pipe.full.index(stage), phase)
                sums += (acc,)
            accs = sums
            stage, phase = advance(stage, phase, T)

        scaled = ()  # type: tuple
        for piece in gl.static_range(PIECES):
            acc, start = accs[piece], n_start + piece // M_PIECES * T.block_n
            if L.group == 0:
                if piece % M_PIECES == 0:
                    by_column = gl.load(own_ptr + weight_rows_of(start + offs_n, L))
                acc *= by_column
            if L.x_scale_chunks == 0:
                acc *= gl.load(x_scales_ptr + x_rows[piece % M_PIECES])
            if results.out_scales_ptr is not None:
                scaled += (acc,)
            else:
                number, top = CONSUMER * PIECES + piece, m_start + piece % M_PIECES * 64
                finish_tile(acc, work_tile, number, top, start, rows, work, results, bias_ptr, L, T)
        if results.out_scales_ptr is not None:
            quantise_and_store(scaled, m_start, n_start, rows, results, bias_ptr, L)


@gluon.jit
def _consume_in_place(
    pipe, work, results, scales_ptr, x_scales_ptr, bias_ptr,
    CONSUMER: gl.constexpr, L: gl.constexpr, T: gl.constexpr,
):  # fmt: skip
    """Run the main loop of INT8 or of a plain weight.

    Their sums stay in the tensor cores, so a step's MMAs queue behind the last step's.
    """
    MMA: gl.constexpr = [16, T.block_n, 256 // L.bits]
    ACC_LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], MMA)
    SUM: gl.constexpr = gl.int32 if L.bits == 8 else gl.float32
    PIECES: gl.constexpr = T.block_m // 64
    M_TILE: gl.constexpr = CONSUMER % T.m_tiles
    N_TILE: gl.constexpr = CONSUMER % T.n_tiles
    gl.static_assert(L.experts == 0 or PIECES == 1, "an INT8 tile of experts has 64 rows")
    gl.static_assert(not T.wide, "only FP8 has wide tiles")
    stage, phase = 0, 0
    for work_tile in range(gl.program_id(0), work.work_tiles, gl.num_programs(0)):
        m_start, n_start, first, last = locate_tile(work_tile, work, L, T)
        m_start, rows = locate_rows(m_start, work, L, T)
        m_start += M_TILE * T.block_m
        n_start += N_TILE * T.block_n
        rows = with_result_rows(rows, m_start, results, T.block_n, 64)
        sums = (gl.full([64, T.block_n], 0, SUM, ACC_LAYOUT),) * PIECES
        for step in range(first, last):
            mbarrier.wait(pipe.full.index(stage), phase)
            x = pipe.x.index(stage * T.m_tiles + M_TILE)
            weights = pipe.weights.index(stage * T.n_tiles + N_TILE).reshape([T.block_n, T.block_k])
            pending = ()  # type: tuple
            for piece in gl.static_range(PIECES):
                left, right = x.slice(64 * piece, 64), weights.permute([1, 0])
                pending += (warpgroup_mma(left, right, sums[piece], is_async=True),)
            sums = _wait_for(pending, PIECES)
            if step > first:
                release(pipe, stage_before(stage, T))
            stage, phase = advance(stage, phase, T)
        sums = _wait_for(sums, 0)
        release(pipe, stage_before(stage, T))

        offs_m = m_start + gl.arange(0, 64, gl.SliceLayout(1, ACC_LAYOUT))[:, None]
        offs_n = n_start + gl.arange(0, T.block_n, gl.SliceLayout(0, ACC_LAYOUT))[None, :]
        if L.bits == 8:
            own_ptr = scales_ptr + rows.expert * L.expert_scales
            by_column = gl.load(own_ptr + weight_rows_of(offs_n, L))
        for piece in gl.static_range(PIECES):
            acc = sums[piece]
            if L.bits == 8:
                by_row = gl.load(x_scales_ptr + gl.minimum(offs_m + 64 * piece, rows.end - 1))
                acc = acc.to(gl.float32) * by_column * by_row
            number, top = CONSUMER * PIECES + piece, m_start + 64 * piece
            finish_tile(acc, work_tile, number, top, n_start, rows, work, results, bias_ptr, L, T)


@gluon.jit
def _wait_for(sums, RUNNING: gl.constexpr):
    """Wait until only the last RUNNING MMAs run, and return `sums` as a tuple."""
    waited = warpgroup_mma_wait(RUNNING, deps=sums)
    return waited if len(sums) > 1 else (waited,)


@gluon.jit
def consume(
    pipe, work, results, scales_ptr, aux_ptr, bias_ptr,
    CONSUMER: gl.constexpr, L: gl.constexpr, T: gl.constexpr,
):  # fmt: skip
    """Run warpgroup number CONSUMER over all of this program's work tiles."""
    if L.bits == 8 and L.format.e4m3:
        _consume_fp8(pipe, work, results, scales_ptr, aux_ptr, bias_ptr, CONSUMER, L, T)
    elif L.bits > 4:  # a plain weight, or one with `int8_inputs`
        _consume_in_place(pipe, work, results, scales_ptr, aux_ptr, bias_ptr, CONSUMER, L, T)
    else:
        _consume_four_bits(pipe, work, results, scales_ptr, aux_ptr, bias_ptr, CONSUMER, L, T)
