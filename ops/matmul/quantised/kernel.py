"""One kernel for every quantised matmul, dense or of experts.

The weight is the MMA's left operand, which may come from registers, and a program takes BLOCK_N of
its rows. A K step is one chunk of 128. Where there are too few programs, the grid's second axis is
split-K.
"""

import triton
import triton.language as tl

from vllm_plugin.ops.matmul.epilogue import (
    add_residual,
    bias_and_gate,
    quantise_blocks,
    weight_rows,
)
from vllm_plugin.ops.matmul.quantised.steps import (
    find_rows,
    reduce_split_k,
    times_block_scale,
)
from vllm_plugin.ops.pdl import pdl_wait_and_trigger, prefetch_to_l2
from vllm_plugin.ops.wgmma import wait_for_wgmma


@triton.jit(do_not_specialize=["M", "group_m"])
def quantised_matmul_kernel(
    x_ptr, x_scales_ptr, codes_ptr, scales_ptr, zeros_ptr, row_scales_ptr, bias_ptr, norm_ptr,
    out_ptr, out_scales_ptr, ids_ptr, map_ptr, order_ptr, tiles_ptr, partials_ptr, semaphores_ptr,
    M, group_m, x_stride, out_stride, eps,
    FORMAT: tl.constexpr, N: tl.constexpr, K: tl.constexpr, ROW_WORDS: tl.constexpr,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, SCALE_ROWS: tl.constexpr,
    X_SCALE_CHUNKS: tl.constexpr, IDS: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    NORM_OFFSET: tl.constexpr, ACTIVATION: tl.constexpr, ADD: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PREFETCH: tl.constexpr,
    PACKED_PTX: tl.constexpr, WGMMA: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Compute one tile of the result. x and the result are each quantised if they have scales.

    FORMAT is the `WeightFormat`. `group_m` tiles of x cross the weight together. X_SCALE_CHUNKS is
    the activations' `chunks_per_scale`.
    """
    X_IN_BLOCKS: tl.constexpr = X_SCALE_CHUNKS > 0
    X_IS_INT8: tl.constexpr = x_ptr.dtype.element_ty == tl.int8
    OUT_N: tl.constexpr = BLOCK_N if ACTIVATION is None else BLOCK_N // 2
    WEIGHT_ROWS: tl.constexpr = N if ACTIVATION is None else 2 * N
    N_TILES: tl.constexpr = (N + OUT_N - 1) // OUT_N
    CHUNKS: tl.constexpr = (K + 127) // 128
    BYTES: tl.constexpr = 2 if x_scales_ptr is None else 1  # of a word
    WORDS: tl.constexpr = 16 * FORMAT.bits // BYTES  # of a chunk
    program, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    pid_m, pid_n = program // N_TILES, program % N_TILES
    if ids_ptr is None and tiles_ptr is None:
        pid_m, pid_n = pid_m // group_m * group_m + program % group_m, program // group_m % N_TILES
    first, last = split * CHUNKS // splits, (split + 1) * CHUNKS // splits
    if USE_PDL and PREFETCH > 0:
        thread = tl.arange(0, 128)
        start = weight_rows(pid_n * BLOCK_N + thread, N, ACTIVATION, 8).to(tl.int64) * ROW_WORDS
        words = tl.minimum(tl.minimum(last, first + PREFETCH) * WORDS, ROW_WORDS) - first * WORDS
        size = tl.where(thread < BLOCK_N, words * BYTES, 0)
        prefetch_to_l2(codes_ptr + start + first * WORDS, size)
    pdl_wait_and_trigger(USE_PDL)

    expert, count, x_row, out_row = find_rows(
        pid_m, M, ids_ptr, map_ptr, order_ptr, tiles_ptr,
        ACTIVATION, IDS, EXPERTS, TOP_K, BLOCK_M,
    )  # fmt: skip
    if count <= 0:
        return
    weight_row = weight_rows(pid_n * BLOCK_N + tl.arange(0, BLOCK_N)[:, None], N, ACTIVATION, 8)
    word, offs_k = tl.arange(0, WORDS)[None, :], tl.arange(0, 128)[:, None]
    code_ptrs = codes_ptr + (expert * WEIGHT_ROWS + weight_row) * ROW_WORDS + word
    x_ptrs, in_x = x_ptr + x_row * x_stride + offs_k, tl.arange(0, BLOCK_M)[None, :] < count
    scale_row = weight_row // SCALE_ROWS * GROUPS
    scales_ptr += expert * ((WEIGHT_ROWS + SCALE_ROWS - 1) // SCALE_ROWS * GROUPS)
    if zeros_ptr is not None:
        zeros_ptr += expert * (WEIGHT_ROWS * GROUPS)

    acc, squares = tl.zeros([BLOCK_N, BLOCK_M], tl.float32), tl.zeros([128, BLOCK_M], tl.float32)
    if X_IN_BLOCKS:  # With x on the left, a thread needs two of its scales, not 32.
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    if X_IS_INT8:
        acc = tl.zeros([BLOCK_N, BLOCK_M], tl.int32)
    for chunk in range(first, last):
        k_left = 128 if K % 128 == 0 else K - chunk * 128
        x = tl.load(x_ptrs + chunk * 128, in_x & (offs_k < k_left), other=0.0)  # [128, BLOCK_M]
        if norm_ptr is not None:
            x32 = x.to(tl.float32)
            squares += x32 * x32
            norm_weight = tl.load(norm_ptr + chunk * 128 + offs_k, offs_k < k_left, other=0.0)
            x = (x32 * (norm_weight.to(tl.float32) + NORM_OFFSET)).to(x.dtype)
        if ROW_WORDS % WORDS == 0:
            weights = tl.load(code_ptrs + chunk * WORDS)  # [BLOCK_N, WORDS]
        else:
            weights = tl.load(code_ptrs + chunk * WORDS, word < k_left // (128 // WORDS), other=0.0)
        if x_scales_ptr is None:
            weights = FORMAT.dequantise(
                weights, scales_ptr, zeros_ptr, scale_row, chunk, x.dtype, GROUP, GROUPS, PACKED_PTX
            )
        if X_IN_BLOCKS:
            x_scale_ptrs = x_scales_ptr + x_row.T * (CHUNKS // X_SCALE_CHUNKS)
            scale = tl.load(x_scale_ptrs + chunk // X_SCALE_CHUNKS, in_x.T, other=0.0)
            if OUT_N <= SCALE_ROWS and (ACTIVATION is None or N % SCALE_ROWS == 0):
                block_ptr = scales_ptr + pid_n * OUT_N // SCALE_ROWS * GROUPS + chunk
                scale = times_block_scale(scale, block_ptr, WEIGHT_ROWS - N, GROUPS, BLOCK_N)
            elif GROUP > 0:
                scale = scale * tl.load(scales_ptr + scale_row.T + chunk)
            acc += tl.dot(x.T, weights.T) * scale
        elif X_IS_INT8:
            acc = tl.dot(weights, x, acc, out_dtype=tl.int32)
        elif FORMAT.scales_accumulator and GROUP > 0:
            scale = tl.load(scales_ptr + scale_row + chunk)
            acc += tl.dot(weights, x, input_precision="ieee") * scale
        else:
            acc = tl.dot(weights, x, acc, input_precision="ieee")
            if WGMMA and x_scales_ptr is None:
                acc = wait_for_wgmma(acc)

    if X_IN_BLOCKS:
        acc = acc.T
    if X_IS_INT8:
        acc = acc.to(tl.float32)
    squares, is_last = tl.sum(squares, axis=0, keep_dims=True), splits == 1
    if splits > 1:
        NORM: tl.constexpr = norm_ptr is not None
        acc, squares, is_last = reduce_split_k(acc, squares, partials_ptr, semaphores_ptr, NORM)
    if FORMAT.scales_accumulator and GROUP == 0:
        acc *= tl.load(scales_ptr + scale_row)
        if x_scales_ptr is not None and not X_IN_BLOCKS:
            acc *= tl.load(x_scales_ptr + x_row, in_x, other=0.0)
    if row_scales_ptr is not None:
        acc *= tl.load(row_scales_ptr + expert * WEIGHT_ROWS + weight_row)
    if norm_ptr is not None:
        acc *= tl.rsqrt(squares / K + eps)
    if bias_ptr is not None:
        bias_ptr += expert * WEIGHT_ROWS
    acc = bias_and_gate(acc, bias_ptr, weight_row, ACTIVATION, 8)
    offs_n = pid_n * OUT_N + tl.arange(0, OUT_N)[:, None]
    out_ptrs, mask = out_ptr + out_row * out_stride + offs_n, in_x & (offs_n < N) & is_last
    acc = add_residual(acc, out_ptrs, mask, ADD)
    if out_scales_ptr is not None:
        scale_ptrs = out_scales_ptr + out_row * (N // 128)
        acc = quantise_blocks(acc, scale_ptrs, pid_n * OUT_N // 128, in_x & is_last, N // 128)
    tl.store(out_ptrs, acc, mask)
