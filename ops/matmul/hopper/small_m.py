"""Up to 8 rows, whose time goes to reading the weight.

A program takes a few rows of the weight over their whole depth, and its warps take neighbouring
chunks side by side, so no sum crosses programs. Tiles are [warp, row of the weight, depth or row].
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from vllm_plugin.ops.activation.kernels import activate
from vllm_plugin.ops.gluon_copies import async_load
from vllm_plugin.ops.matmul.hopper.dequantise import (
    biased_plane,
    biased_zero,
    fp8_half,
    load_groups,
)
from vllm_plugin.ops.pdl import follow_previous_kernel, prefetch_to_l2


@gluon.jit
def _axes(COLUMNS: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr):
    warp = gl.arange(0, gl.num_warps(), gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))
    middle = gl.arange(0, COLUMNS, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))
    last = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))
    return warp[:, None][:, :, None], middle[None, :][:, :, None], last[None, :][:, None, :]


@gluon.jit
def _weight_rows(column, L: gl.constexpr, T: gl.constexpr):
    """Gates and their partners take turns. Past the end, the last output repeats."""
    index = gl.program_id(0) * T.columns + column
    if L.activation is None:
        row = gl.minimum(index, L.outputs - 1)
    else:
        row = gl.minimum(index // 2, L.outputs - 1) + index % 2 * L.outputs
    return row


@gluon.jit
def _turn_of_words(codes_ptr, turn, LAYOUT: gl.constexpr, L: gl.constexpr, T: gl.constexpr):
    """Their pointers. Past the depth, the last chunk repeats."""
    WORDS: gl.constexpr = 64 if L.kind == "fp8" else 32
    warp, column, word = _axes(T.columns, WORDS, LAYOUT)
    ptrs = codes_ptr + _weight_rows(column, L, T).to(gl.int64) * (L.depth // 128 * WORDS) + word
    if L.depth % (128 * T.warps) == 0:
        ptrs = ptrs + warp * WORDS + turn * T.warps * WORDS
    else:
        ptrs += gl.minimum(turn * T.warps + warp, L.depth // 128 - 1) * WORDS
    return ptrs


@gluon.jit
def _load_along_depth(ptrs, k, start, L: gl.constexpr, T: gl.constexpr):
    if L.depth % (128 * T.warps) == 0:
        values = gl.load(ptrs + k + start)
    else:
        values = gl.load(ptrs + k + start, k + start < L.depth, other=0.0)
    return values


@gluon.jit
def _stage_row(x_ptr, norm_ptr, eps, NORM_OFFSET: gl.constexpr, L: gl.constexpr, T: gl.constexpr):
    """[turn, warp, chunk] in shared memory, each chunk in the order of the weight's planes."""
    TURNS: gl.constexpr = (L.depth + 128 * T.warps - 1) // (128 * T.warps)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [T.warps, 1], [1, 0])
    k = gl.arange(0, 128, gl.SliceLayout(0, LAYOUT))[None, :]
    if L.kind == "fp8":
        k = k % 64 // 8 * 16 + k // 64 * 8 + k % 8
    k += gl.arange(0, T.warps, gl.SliceLayout(1, LAYOUT))[:, None] * 128
    k = gl.max_contiguous(gl.multiple_of(k, [1, 8]), [1, 8])
    turns, squares = (), gl.full([T.warps, 128], 0.0, gl.float32, LAYOUT)  # type: tuple, gl.tensor
    for turn in gl.static_range(TURNS):
        x = _load_along_depth(x_ptr, k, turn * T.warps * 128, L, T).to(gl.float32)
        if norm_ptr is not None:
            squares += x * x
            gain = _load_along_depth(norm_ptr, k, turn * T.warps * 128, L, T).to(gl.float32)
            x *= gain + NORM_OFFSET
        turns += (x,)
    factor = 1.0 if norm_ptr is None else gl.rsqrt(gl.sum(gl.sum(squares, 1), 0) / L.depth + eps)
    DTYPE: gl.constexpr = x_ptr.dtype.element_ty
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    staged = gl.allocate_shared_memory(DTYPE, [TURNS, T.warps, 128], PLAIN)
    for turn in gl.static_range(TURNS):
        staged.index(turn).store((turns[turn] * factor).to(DTYPE))
    return staged


@gluon.jit
def _load_planes(x, turn, RIGHT: gl.constexpr, L: gl.constexpr, T: gl.constexpr):
    """The inputs that each plane of a turn's words multiplies, from a staged row or pointers."""
    SIZE: gl.constexpr = 64 if L.kind == "fp8" else 32
    warp, k, row = _axes(SIZE, 8, RIGHT)
    k = warp * 128 + (k // 8 * 16 + k % 8 if L.kind == "fp8" else k)
    k = gl.max_contiguous(gl.multiple_of(k, [1, 8, 1]), [1, 8, 1])
    planes = ()  # type: tuple
    for plane in gl.static_range(128 // SIZE):
        if T.staged:
            values = x.index(turn).slice(plane * SIZE, SIZE, 1).load(gl.SliceLayout(2, RIGHT))
            values, _ = gl.broadcast(values[:, :, None], row)
        else:
            start = turn * T.warps * 128 + plane * (8 if L.kind == "fp8" else 32)
            values = _load_along_depth(x, k, start, L, T)
        planes += (values,)
    return planes


@gluon.jit
def _multiply(words, planes, groups, total, L: gl.constexpr):
    """Scales go on each group's sum, which has fewer numbers than the group."""
    DTYPE: gl.constexpr = planes[0].dtype
    EACH: gl.constexpr = len(planes) // len(groups)
    for index in gl.static_range(len(groups)):
        part = gl.full_like(total, 0.0)
        for plane in gl.static_range(index * EACH, index * EACH + EACH):
            if L.kind == "fp8":
                weights = fp8_half(words, plane, DTYPE)
            else:
                zero = gl.reshape(biased_zero(groups[index], DTYPE), words.shape[:2])
                zero = gl.convert_layout(zero, gl.SliceLayout(2, words.type.layout))
                weights = biased_plane(words, plane, DTYPE) - zero[:, :, None]
            part = mma_v2(weights, planes[plane], part)
        total += part * groups[index][0].to(gl.float32)
    return total


@gluon.jit
def _store(total, bias_ptr, out_ptr, out_stride, num_rows, L: gl.constexpr, T: gl.constexpr):
    """A thread gathers all warps' sums for two rows of the weight."""
    DOWN: gl.constexpr = T.columns // 16
    GATHERED: gl.constexpr = gl.BlockedLayout(
        [T.warps, 2, 1], [1, 8, 4], [1, DOWN, T.warps // DOWN], [1, 2, 0]
    )
    result = gl.sum(gl.convert_layout(total, GATHERED), 0)
    if bias_ptr is not None:
        column = gl.arange(0, T.columns, gl.SliceLayout(1, result.type.layout))[:, None]
        result += gl.load(bias_ptr + _weight_rows(column, L, T)).to(gl.float32)
    if L.activation is not None:
        gate, up = gl.split(gl.permute(gl.reshape(result, [T.columns // 2, 2, 8]), [0, 2, 1]))
        result = activate(gate, gl.constexpr(L.activation)) * up
    WIDTH: gl.constexpr = result.shape[0]
    output = gl.arange(0, WIDTH, gl.SliceLayout(1, result.type.layout))[:, None]
    output += gl.program_id(0) * WIDTH
    row = gl.arange(0, 8, gl.SliceLayout(0, result.type.layout))[None, :]
    ptrs = out_ptr + row.to(gl.int64) * out_stride + output
    exists = (row < num_rows) & (output < L.outputs)
    if L.add:
        result += gl.load(ptrs, exists).to(gl.float32)
    gl.store(ptrs, result.to(out_ptr.dtype.element_ty), exists)


@gluon.jit(do_not_specialize=["num_rows"])
def quantised_few_rows_kernel(
    x_ptr, codes_ptr, scales_ptr, zeros_ptr, bias_ptr, norm_ptr, out_ptr,
    num_rows, x_stride, out_stride, eps,
    NORM_OFFSET: gl.constexpr, L: gl.constexpr, T: gl.constexpr, DEPENDENT: gl.constexpr,
):  # fmt: skip
    """The depth is whole chunks. Only a staged row takes a norm."""
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [T.warps, 1, 1], [1, 16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 8)  # in runs of 16 bytes, as they load
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, SUMS, 8)
    WORDS: gl.constexpr = 64 if L.kind == "fp8" else 32
    COPY: gl.constexpr = gl.BlockedLayout(
        [1, 1, 8], [1, 256 // WORDS, WORDS // 8], [T.warps, 1, 1], [2, 1, 0]
    )
    SLOTS: gl.constexpr = T.slots
    TURNS: gl.constexpr = (L.depth + 128 * T.warps - 1) // (128 * T.warps)
    if SLOTS > 0:
        SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(32, 1, WORDS // 32, [2, 1, 0])
        ring = gl.allocate_shared_memory(gl.int16, [SLOTS, T.warps, T.columns, WORDS], SWIZZLED)
        for slot in gl.static_range(SLOTS):
            if slot < TURNS:
                ptrs = _turn_of_words(codes_ptr, slot, COPY, L, T)
                async_load(ring.index(slot), ptrs)
            async_copy.commit_group()
    else:
        ahead = gl.load(_turn_of_words(codes_ptr, 0, LEFT, L, T), eviction_policy="evict_first")
    warp, column, _ = _axes(T.columns, 8, SUMS)
    scale_row = _weight_rows(column, L, T) // L.scale_rows * L.groups
    next_groups = load_groups(scales_ptr, zeros_ptr, scale_row, warp, L)
    STRIDE: gl.constexpr = L.depth // 128 * WORDS
    ASKED: gl.constexpr = max(SLOTS, 1) * T.warps * WORDS
    if T.prefetch > 0 and ASKED < STRIDE:
        thread = gl.arange(0, 32 * T.warps, gl.BlockedLayout([1], [32], [T.warps], [0]))
        size = gl.where(thread < T.columns, min(T.prefetch, 2 * (STRIDE - ASKED)), 0)
        prefetch_to_l2(codes_ptr + _weight_rows(thread, L, T).to(gl.int64) * STRIDE + ASKED, size)
    follow_previous_kernel(DEPENDENT)

    if T.staged:
        x = _stage_row(x_ptr, norm_ptr, eps, NORM_OFFSET, L, T)
    else:
        _warp, _k, row = _axes(WORDS, 8, RIGHT)
        x = x_ptr + gl.minimum(row, num_rows - 1).to(gl.int64) * x_stride
        next_planes = _load_planes(x, 0, RIGHT, L, T)
    total = gl.full([T.warps, T.columns, 8], 0.0, gl.float32, SUMS)
    for turn in range(TURNS):
        following, groups = gl.minimum(turn + 1, TURNS - 1), next_groups
        if not T.staged:
            planes, next_planes = next_planes, _load_planes(x, following, RIGHT, L, T)
        if L.group > 0:
            chunk = following * T.warps + warp
            next_groups = load_groups(scales_ptr, zeros_ptr, scale_row, chunk, L)
        if SLOTS > 0:
            async_copy.wait_group(SLOTS - 1)
            words = ring.index(turn % SLOTS).load(LEFT)
            # Without the first test, a single turn leaves a dead branch that crashes Triton 3.6.
            if SLOTS < TURNS and turn + SLOTS < TURNS:
                later = _turn_of_words(codes_ptr, turn + SLOTS, COPY, L, T)
                async_load(ring.index(turn % SLOTS), later)
            async_copy.commit_group()
        else:
            later = _turn_of_words(codes_ptr, following, LEFT, L, T)
            words, ahead = ahead, gl.load(later, eviction_policy="evict_first")
        if T.staged:
            planes = _load_planes(x, turn, RIGHT, L, T)
        total = _multiply(words, planes, groups, total, L)
    _store(total, bias_ptr, out_ptr, out_stride, num_rows, L, T)
