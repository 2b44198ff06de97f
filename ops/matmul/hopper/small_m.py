"""Hopper's quantised matmul for an M of up to 8, which is bound by reading the weight.

A program takes a few rows of the weight over all of K, and its warps take neighbouring chunks side
by side, so no sum crosses programs. Tiles are [warp, N, K or M]. Where it sums a token's experts,
`L.ranks` warps take each chunk, one for each expert.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from vllm_plugin.ops.gluon_copies import async_load
from vllm_plugin.ops.matmul.epilogue import add_residual, bias_and_gate, weight_rows
from vllm_plugin.ops.matmul.hopper.routing import Routing, find_expert, find_rows, load_topk_weights
from vllm_plugin.ops.matmul.hopper.scales import load_groups, load_row_scales, prefetch_groups
from vllm_plugin.ops.pdl import pdl_wait_and_trigger, pdl_wait_if_work, prefetch_to_l2


@gluon.jit
def _axes(BLOCK_N: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr):
    """Return the indices along each axis of a [warps, BLOCK_N, SIZE] tile."""
    warp = gl.arange(0, gl.num_warps(), gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))
    middle = gl.arange(0, BLOCK_N, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))
    last = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))
    return warp[:, None][:, :, None], middle[None, :][:, :, None], last[None, :][:, None, :]


@gluon.jit
def _weight_rows(offs_n, L: gl.constexpr, T: gl.constexpr):
    """Map a tile's indices to weight rows, gate and up alternating. Past N, the last repeats."""
    index = gl.program_id(0) * T.block_n + offs_n
    return weight_rows(index, L.n, gl.constexpr(L.activation), 1)


@gluon.jit
def _word_pointers(codes_ptr, step, LAYOUT: gl.constexpr, L: gl.constexpr, T: gl.constexpr):
    """Point to the weight's words for one K step. Past K, the last chunk repeats."""
    WORDS: gl.constexpr = 8 * L.bits
    CHUNKS: gl.constexpr = (L.k + 127) // 128
    K_WARPS: gl.constexpr = T.warps // L.ranks
    warp, offs_n, word = _axes(T.block_n, WORDS, LAYOUT)
    ptrs = codes_ptr + _weight_rows(offs_n, L, T).to(gl.int64) * (CHUNKS * WORDS) + word
    if CHUNKS % K_WARPS == 0:
        ptrs = ptrs + warp // L.ranks * WORDS + step * K_WARPS * WORDS
    else:
        ptrs += gl.minimum(step * K_WARPS + warp // L.ranks, CHUNKS - 1) * WORDS
    return ptrs


@gluon.jit
def _expert_codes(codes_ptr, expert, L: gl.constexpr):
    """Point to an expert's words. A warp without one reads the first's, and its sum is dropped."""
    if L.experts > 0:
        SIZE: gl.constexpr = L.weight_rows * ((L.k + 127) // 128) * 8 * L.bits
        codes_ptr += gl.maximum(expert, 0).to(gl.int64) * SIZE
    return codes_ptr


@gluon.jit
def _prefetch_rows(codes_ptr, scales_ptr, aux_ptr, routing, L: gl.constexpr, T: gl.constexpr):
    """Prefetch to L2 the words that follow those which are being loaded, and an expert's scales."""
    WORDS: gl.constexpr = 8 * L.bits
    STRIDE: gl.constexpr = (L.k + 127) // 128 * WORDS
    LOADED: gl.constexpr = max(T.stages, 1) * T.warps // L.ranks * WORDS
    thread = gl.arange(0, 32 * T.warps, gl.BlockedLayout([1], [32], [T.warps], [0]))
    expert = find_expert(routing, thread // T.block_n, L)
    offs_n = thread % T.block_n if L.experts > 0 else thread
    if L.experts > 0:
        row = _weight_rows(offs_n, L, T)
        prefetch_groups(scales_ptr, aux_ptr, gl.maximum(expert, 0), row, 0, STRIDE // WORDS, L)
    if T.prefetch > 0 and LOADED < STRIDE:
        ptrs = _expert_codes(codes_ptr, expert, L)
        size = gl.where(thread < T.block_n * L.ranks, min(T.prefetch, 2 * (STRIDE - LOADED)), 0)
        prefetch_to_l2(ptrs + _weight_rows(offs_n, L, T).to(gl.int64) * STRIDE + LOADED, size)


@gluon.jit
def _load_along_k(ptrs, offs_k, start, L: gl.constexpr, T: gl.constexpr):
    if L.k % (128 * T.warps // L.ranks) == 0:
        values = gl.load(ptrs + offs_k + start)
    else:
        values = gl.load(ptrs + offs_k + start, offs_k + start < L.k, other=0.0)
    return values


@gluon.jit
def _stage_row(x_ptr, norm_ptr, eps, NORM_OFFSET: gl.constexpr, L: gl.constexpr, T: gl.constexpr):
    """Norm x's one row into shared memory as [step, warp, chunk].

    Each chunk is in the order of the weight's planes.
    """
    STEPS: gl.constexpr = (L.k + 128 * T.warps - 1) // (128 * T.warps)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [T.warps, 1], [1, 0])
    offs_k = gl.arange(0, 128, gl.SliceLayout(0, LAYOUT))[None, :]
    if L.bits == 8:
        offs_k = offs_k % 64 // 8 * 16 + offs_k // 64 * 8 + offs_k % 8
    offs_k += gl.arange(0, T.warps, gl.SliceLayout(1, LAYOUT))[:, None] * 128
    offs_k = gl.max_contiguous(gl.multiple_of(offs_k, [1, 8]), [1, 8])
    steps, squares = (), gl.full([T.warps, 128], 0.0, gl.float32, LAYOUT)  # type: tuple, gl.tensor
    for step in gl.static_range(STEPS):
        x = _load_along_k(x_ptr, offs_k, step * T.warps * 128, L, T).to(gl.float32)
        if norm_ptr is not None:
            squares += x * x
            norm_weight = _load_along_k(norm_ptr, offs_k, step * T.warps * 128, L, T).to(gl.float32)
            x *= norm_weight + NORM_OFFSET
        steps += (x,)
    factor = 1.0 if norm_ptr is None else gl.rsqrt(gl.sum(gl.sum(squares, 1), 0) / L.k + eps)
    DTYPE: gl.constexpr = x_ptr.dtype.element_ty
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    staged = gl.allocate_shared_memory(DTYPE, [STEPS, T.warps, 128], PLAIN)
    for step in gl.static_range(STEPS):
        staged.index(step).store((steps[step] * factor).to(DTYPE))
    return staged


@gluon.jit
def _load_planes(x, step, RIGHT: gl.constexpr, L: gl.constexpr, T: gl.constexpr):
    """Load the part of x that each plane of a K step multiplies, from a staged row or pointers."""
    SIZE: gl.constexpr = 8 * L.bits
    warp, offs_k, row = _axes(SIZE, 8, RIGHT)
    offs_k = warp // L.ranks * 128 + (offs_k // 8 * 16 + offs_k % 8 if L.bits == 8 else offs_k)
    offs_k = gl.max_contiguous(gl.multiple_of(offs_k, [1, 8, 1]), [1, 8, 1])
    planes = ()  # type: tuple
    for plane in gl.static_range(128 // SIZE):
        if T.staged:
            values = x.index(step).slice(plane * SIZE, SIZE, 1).load(gl.SliceLayout(2, RIGHT))
            values, _ = gl.broadcast(values[:, :, None], row)
        else:
            start = step * (T.warps // L.ranks) * 128 + plane * (8 if L.bits == 8 else 32)
            values = _load_along_k(x, offs_k, start, L, T)
        planes += (values,)
    return planes


@gluon.jit
def _beside(words, by_row):
    """Convert a number for each warp and weight row to the words' layout."""
    by_row = gl.reshape(by_row, words.shape[:2])
    return gl.convert_layout(by_row, gl.SliceLayout(2, words.type.layout))[:, :, None]


@gluon.jit
def _scaled_mma_step(words, planes, groups, acc, L: gl.constexpr):
    """Accumulate one K step of a format whose scales may change within an MMA."""
    LEFT: gl.constexpr = words.type.layout
    column = _axes(words.shape[1], words.shape[2], LEFT)[2]
    moved = ()  # type: tuple
    for index in gl.static_range(len(groups)):
        scale = _beside(words, groups[index][0])
        moved += ((scale, _beside(words, groups[index][1])) if L.zeros else (scale,),)
    for plane in gl.static_range(len(planes)):
        weights = L.format.hopper_dequantise(words, column, moved, plane, planes[0].dtype)
        acc = mma_v2(weights, planes[plane], acc)
    return acc


@gluon.jit
def _mma_step(words, planes, groups, acc, L: gl.constexpr):
    """Accumulate one K step. Scales go on each group's sum, which is smaller than the group."""
    DTYPE: gl.constexpr = planes[0].dtype
    BY_PLANE: gl.constexpr = L.format.hopper_plane_scale is not None
    GROUPS: gl.constexpr = len(planes) if BY_PLANE else len(groups)
    EACH: gl.constexpr = len(planes) // GROUPS
    for index in gl.static_range(GROUPS):
        partial = gl.full_like(acc, 0.0)
        for plane in gl.static_range(index * EACH, index * EACH + EACH):
            weights = L.format.hopper_upcast(
                words, _beside(words, groups[index][1]) if L.zeros else None, plane, DTYPE
            )
            partial = mma_v2(weights, planes[plane], partial)
        if BY_PLANE:
            acc += partial * L.format.hopper_plane_scale(groups[0][0], index)
        else:
            acc += partial * groups[index][0].to(gl.float32)
    return acc


@gluon.jit
def _weigh_experts(acc, expert, bias_ptr, routing, L: gl.constexpr, T: gl.constexpr):
    """Add each expert's bias in one of its warps, and multiply by the top-k weights."""
    LAYOUT: gl.constexpr = acc.type.layout
    warp, offs_n, _ = _axes(T.block_n, 8, LAYOUT)
    if bias_ptr is not None:
        at = _weight_rows(offs_n, L, T) + gl.maximum(expert, 0) * L.weight_rows
        acc += gl.where(warp < L.ranks, gl.load(bias_ptr + at).to(gl.float32), 0.0)
    return gl.where(expert >= 0, acc * load_topk_weights(routing, warp, L), 0.0)


@gluon.jit
def _store(
    acc, expert, bias_ptr, out_ptr, out_stride, routing, M, L: gl.constexpr, T: gl.constexpr
):  # fmt: skip
    """Reduce over the warps, apply the epilogue and store. A thread takes two weight rows."""
    WARPS_N: gl.constexpr = T.block_n // 16
    GATHERED: gl.constexpr = gl.BlockedLayout(
        [T.warps, 2, 1], [1, 8, 4], [1, WARPS_N, T.warps // WARPS_N], [1, 2, 0]
    )
    result = gl.sum(gl.convert_layout(acc, GATHERED), 0)
    offs_n = gl.arange(0, T.block_n, gl.SliceLayout(1, result.type.layout))[:, None]
    weight_row = _weight_rows(offs_n, L, T) + expert * L.weight_rows
    result = bias_and_gate(result, bias_ptr, weight_row, gl.constexpr(L.activation), 1)
    OUT_N: gl.constexpr = result.shape[0]
    out_n = gl.arange(0, OUT_N, gl.SliceLayout(1, result.type.layout))[:, None]
    out_n += gl.program_id(0) * OUT_N
    row = gl.arange(0, 8, gl.SliceLayout(0, result.type.layout))[None, :]
    _, out_row, count = find_rows(routing, 0, row, M, L)
    ptrs = out_ptr + out_row.to(gl.int64) * out_stride + out_n
    mask = (row < count) & (out_n < L.n)
    result = add_residual(result, ptrs, mask, gl.constexpr(L.add))
    gl.store(ptrs, result.to(out_ptr.dtype.element_ty), mask)


@gluon.jit(do_not_specialize=["M"])
def quantised_small_m_kernel(
    x_ptr, codes_ptr, scales_ptr, aux_ptr, bias_ptr, norm_ptr, out_ptr,
    ids_ptr, map_ptr, order_ptr, tiles_ptr, topk_weights_ptr, M, x_stride, out_stride, eps,
    NORM_OFFSET: gl.constexpr, L: gl.constexpr, T: gl.constexpr, USE_PDL: gl.constexpr,
):  # fmt: skip
    """Compute one N tile of the result. Only a staged row takes a norm.

    The weight's rows are whole chunks. An expert's down projection starts on them before it waits,
    since its routing is two kernels old. `aux_ptr` has the zero points or the rows' scales.
    """
    ACC_LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [T.warps, 1, 1], [1, 16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, ACC_LAYOUT, 8)  # in runs of 16 bytes, as they load
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, ACC_LAYOUT, 8)
    WORDS: gl.constexpr = 8 * L.bits
    COPY: gl.constexpr = gl.BlockedLayout(
        [1, 1, 8], [1, 256 // WORDS, WORDS // 8], [T.warps, 1, 1], [2, 1, 0]
    )
    STAGES: gl.constexpr = T.stages
    K_WARPS: gl.constexpr = T.warps // L.ranks
    STEPS: gl.constexpr = (L.k + 128 * K_WARPS - 1) // (128 * K_WARPS)
    WAITS_FIRST: gl.constexpr = L.experts > 0 and L.activation is not None
    if WAITS_FIRST:
        pdl_wait_and_trigger(USE_PDL)
    routing = Routing(ids_ptr, map_ptr, order_ptr, tiles_ptr, topk_weights_ptr)
    expert = find_expert(routing, _axes(T.block_n, WORDS, COPY if STAGES > 0 else LEFT)[0], L)
    if L.experts > 0 and topk_weights_ptr is None and expert < 0:
        pdl_wait_if_work(expert >= 0, USE_PDL)
        return
    words_ptr = _expert_codes(codes_ptr, expert, L)
    if STAGES > 0:
        SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(32, 1, WORDS // 32, [2, 1, 0])
        buffers = gl.allocate_shared_memory(gl.int16, [STAGES, T.warps, T.block_n, WORDS], SWIZZLED)
        for stage in gl.static_range(STAGES):
            if stage < STEPS:
                ptrs = _word_pointers(words_ptr, stage, COPY, L, T)
                async_load(buffers.index(stage), ptrs)
            async_copy.commit_group()
    else:
        next_words = gl.load(
            _word_pointers(words_ptr, 0, LEFT, L, T), eviction_policy="evict_first"
        )
    warp, offs_n, _ = _axes(T.block_n, 8, ACC_LAYOUT)
    scale_row = _weight_rows(offs_n, L, T) // L.scale_rows * L.groups
    if topk_weights_ptr is not None:
        expert = find_expert(routing, warp, L)  # in the accumulator's layout
    scale_row += gl.maximum(expert, 0) * L.expert_scales
    next_groups = load_groups(scales_ptr, aux_ptr, scale_row, warp // L.ranks, L)
    if L.row_scales:
        row_scales = load_row_scales(aux_ptr, gl.maximum(expert, 0), _weight_rows(offs_n, L, T), L)
    _prefetch_rows(codes_ptr, scales_ptr, aux_ptr, routing, L, T)
    if not WAITS_FIRST:
        pdl_wait_and_trigger(USE_PDL)

    if T.staged:
        if L.experts > 0:
            x_ptr += find_rows(routing, 0, 0, M, L)[0].to(gl.int64) * x_stride
        x = _stage_row(x_ptr, norm_ptr, eps, NORM_OFFSET, L, T)
    else:
        x_warp, _k, row = _axes(WORDS, 8, RIGHT)
        x = x_ptr + find_rows(routing, x_warp, row, M, L)[0].to(gl.int64) * x_stride
        next_planes = _load_planes(x, 0, RIGHT, L, T)
    acc = gl.full([T.warps, T.block_n, 8], 0.0, gl.float32, ACC_LAYOUT)
    for step in range(STEPS):
        next_step, groups = gl.minimum(step + 1, STEPS - 1), next_groups
        if not T.staged:
            planes, next_planes = next_planes, _load_planes(x, next_step, RIGHT, L, T)
        if L.group > 0:
            chunk = next_step * K_WARPS + warp // L.ranks
            next_groups = load_groups(scales_ptr, aux_ptr, scale_row, chunk, L)
        if STAGES > 0:
            async_copy.wait_group(STAGES - 1)
            words = buffers.index(step % STAGES).load(LEFT)
            # Without the first test, a single step leaves a dead branch that crashes Triton 3.6.
            if STAGES < STEPS and step + STAGES < STEPS:
                next_ptrs = _word_pointers(words_ptr, step + STAGES, COPY, L, T)
                async_load(buffers.index(step % STAGES), next_ptrs)
            async_copy.commit_group()
        else:
            next_ptrs = _word_pointers(words_ptr, next_step, LEFT, L, T)
            words, next_words = next_words, gl.load(next_ptrs, eviction_policy="evict_first")
        if T.staged:
            planes = _load_planes(x, step, RIGHT, L, T)
        if L.format.hopper_upcast is None:
            acc = _scaled_mma_step(words, planes, groups, acc, L)
        else:
            acc = _mma_step(words, planes, groups, acc, L)
    if L.row_scales:
        acc *= row_scales
    if topk_weights_ptr is None:
        _store(acc, expert, bias_ptr, out_ptr, out_stride, routing, M, L, T)
    else:
        acc = _weigh_experts(acc, expert, bias_ptr, routing, L, T)
        _store(acc, 0, None, out_ptr, out_stride, routing, M, L, T)
