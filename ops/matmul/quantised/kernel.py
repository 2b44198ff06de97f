"""One kernel for every quantised product, dense or of experts.

The weight is the matrix unit's left operand, which may come from registers, and a program takes
COLUMNS of its rows. Where that gives too few programs, the grid's second axis splits the depth.
"""

import triton
import triton.language as tl

from vllm_plugin.ops.matmul.quantised.steps import (
    apply_gate,
    find_rows,
    join_splits,
    round_blocks,
    times_block_scale,
    weight_rows,
)
from vllm_plugin.ops.matmul.quantised.unpack import decode_fp8, decode_nibbles
from vllm_plugin.ops.pdl import follow_previous_kernel, prefetch_to_l2


@triton.jit(do_not_specialize=["num_rows", "band"])
def quantised_product_kernel(
    x_ptr, x_scales_ptr, codes_ptr, scales_ptr, zeros_ptr, bias_ptr, norm_ptr, out_ptr,
    out_scales_ptr, ids_ptr, map_ptr, order_ptr, tiles_ptr, parts_ptr, arrivals_ptr,
    num_rows, band, x_stride, out_stride, eps,
    KIND: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, SCALE_ROWS: tl.constexpr, X_SPAN: tl.constexpr,
    IDS: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    NORM_OFFSET: tl.constexpr, ACTIVATION: tl.constexpr, ADD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PREFETCH: tl.constexpr,
    PAIRED: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """With their scales, x and the result are FP8. `band` tiles of x cross the weight together.

    X_SPAN is `RoundedRows.chunks_in_a_scale`.
    """
    X_IN_BLOCKS: tl.constexpr = X_SPAN > 0
    WIDTH: tl.constexpr = COLUMNS if ACTIVATION is None else COLUMNS // 2
    HEIGHT: tl.constexpr = OUTPUTS if ACTIVATION is None else 2 * OUTPUTS
    PARTS: tl.constexpr = (OUTPUTS + WIDTH - 1) // WIDTH
    CHUNKS: tl.constexpr = (DEPTH + 127) // 128
    BYTES: tl.constexpr = 2 if x_scales_ptr is None else 1  # of a word
    WORDS: tl.constexpr = 128 // BYTES if KIND == "fp8" else 32
    STRIDE: tl.constexpr = DEPTH // BYTES if KIND == "fp8" else CHUNKS * WORDS
    program, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    tile, part = program // PARTS, program % PARTS
    if ids_ptr is None and tiles_ptr is None:
        tile, part = tile // band * band + program % band, program // band % PARTS
    first, last = split * CHUNKS // splits, (split + 1) * CHUNKS // splits
    if DEPENDENT and PREFETCH > 0:
        thread = tl.arange(0, 128)
        start = weight_rows(part * COLUMNS + thread, OUTPUTS, ACTIVATION).to(tl.int64) * STRIDE
        words = tl.minimum(tl.minimum(last, first + PREFETCH) * WORDS, STRIDE) - first * WORDS
        size = tl.where(thread < COLUMNS, words * BYTES, 0)
        prefetch_to_l2(codes_ptr + start + first * WORDS, size)
    follow_previous_kernel(DEPENDENT)

    expert, count, source, target = find_rows(
        tile, num_rows, ids_ptr, map_ptr, order_ptr, tiles_ptr,
        ACTIVATION, IDS, EXPERTS, TOP_K, ROWS,
    )  # fmt: skip
    if count <= 0:
        return
    weight_row = weight_rows(part * COLUMNS + tl.arange(0, COLUMNS)[:, None], OUTPUTS, ACTIVATION)
    word, k = tl.arange(0, WORDS)[None, :], tl.arange(0, 128)[:, None]
    code_ptrs = codes_ptr + (expert * HEIGHT + weight_row) * STRIDE + word  # [COLUMNS, WORDS]
    x_ptrs, in_x = x_ptr + source * x_stride + k, tl.arange(0, ROWS)[None, :] < count
    scale_row = weight_row // SCALE_ROWS * GROUPS
    scales_ptr += expert * ((HEIGHT + SCALE_ROWS - 1) // SCALE_ROWS * GROUPS)
    if zeros_ptr is not None:
        zeros_ptr += expert * (HEIGHT * GROUPS)

    total, squares = tl.zeros([COLUMNS, ROWS], tl.float32), tl.zeros([128, ROWS], tl.float32)
    if X_IN_BLOCKS:  # With x on the left, a thread needs two of its scales, not 32.
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for chunk in range(first, last):
        left = 128 if DEPTH % 128 == 0 else DEPTH - chunk * 128
        x = tl.load(x_ptrs + chunk * 128, in_x & (k < left), other=0.0)  # [128, ROWS]
        if norm_ptr is not None:
            wide = x.to(tl.float32)
            squares += wide * wide
            gain = tl.load(norm_ptr + chunk * 128 + k, k < left, other=0.0).to(tl.float32)
            x = (wide * (gain + NORM_OFFSET)).to(x.dtype)
        if KIND != "fp8":
            weights = decode_nibbles(
                tl.load(code_ptrs + chunk * WORDS), scales_ptr, zeros_ptr, scale_row, chunk,
                x.dtype, KIND, GROUP, GROUPS, PAIRED,
            )  # fmt: skip
        else:
            weights = tl.load(code_ptrs + chunk * WORDS, word < left // BYTES, other=0.0)
            if x_scales_ptr is None:
                weights = decode_fp8(weights, x.dtype, PAIRED)
        if X_IN_BLOCKS:
            x_scale_ptrs = x_scales_ptr + source.T * (CHUNKS // X_SPAN) + chunk // X_SPAN
            scale = tl.load(x_scale_ptrs, in_x.T, other=0.0)
            if WIDTH <= SCALE_ROWS and (ACTIVATION is None or OUTPUTS % SCALE_ROWS == 0):
                block_ptr = scales_ptr + part * WIDTH // SCALE_ROWS * GROUPS + chunk
                scale = times_block_scale(scale, block_ptr, HEIGHT - OUTPUTS, GROUPS, COLUMNS)
            elif GROUP > 0:
                scale = scale * tl.load(scales_ptr + scale_row.T + chunk)
            total += tl.dot(x.T, weights.T) * scale
        elif KIND == "fp8" and GROUP > 0:
            scale = tl.load(scales_ptr + scale_row + chunk)
            total += tl.dot(weights, x, input_precision="ieee") * scale
        else:
            total = tl.dot(weights, x, total, input_precision="ieee")

    if X_IN_BLOCKS:
        total = total.T
    squares, is_last = tl.sum(squares, axis=0, keep_dims=True), splits == 1
    if splits > 1:
        NORM: tl.constexpr = norm_ptr is not None
        total, squares, is_last = join_splits(total, squares, parts_ptr, arrivals_ptr, NORM)
    if KIND == "fp8" and GROUP == 0:
        total *= tl.load(scales_ptr + scale_row)
        if x_scales_ptr is not None and not X_IN_BLOCKS:
            total *= tl.load(x_scales_ptr + source, in_x, other=0.0)
    if norm_ptr is not None:
        total *= tl.rsqrt(squares / DEPTH + eps)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + expert * HEIGHT + weight_row).to(tl.float32)
    if ACTIVATION is not None:
        total = apply_gate(total, ACTIVATION)
    output = part * WIDTH + tl.arange(0, WIDTH)[:, None]
    out_ptrs, exists = out_ptr + target * out_stride + output, in_x & (output < OUTPUTS) & is_last
    if ADD:
        total += tl.load(out_ptrs, exists).to(tl.float32)
    if out_scales_ptr is not None:
        scale_ptrs = out_scales_ptr + target * (OUTPUTS // 128)
        total = round_blocks(total, scale_ptrs, part * WIDTH // 128, in_x & is_last, OUTPUTS // 128)
    tl.store(out_ptrs, total, exists)
