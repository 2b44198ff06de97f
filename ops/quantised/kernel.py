"""One kernel for every quantised product, dense or of experts.

The weight is the matrix unit's left operand, which may come from registers, and a program takes
COLUMNS of its rows. Where that gives too few programs, the grid's second axis splits the depth.
"""

import triton
import triton.language as tl

from vllm_plugin.ops.activation import activate, sigmoid
from vllm_plugin.ops.dependent_launch import follow_previous_kernel, prefetch_to_l2
from vllm_plugin.ops.experts.ungrouped import load_experts
from vllm_plugin.ops.quantised.decoding import decode_fp8, decode_nibbles


@triton.jit
def _weight_rows(index, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr):
    """A gate's partner is 8 rows on, in the same thread. Past the end, the last output repeats."""
    if ACTIVATION is None:
        row = tl.minimum(index, OUTPUTS - 1)
    else:
        row = tl.minimum(index // 16 * 8 + index % 8, OUTPUTS - 1) + index // 8 % 2 * OUTPUTS
    return row


@triton.jit
def _gate(total, ACTIVATION: tl.constexpr):
    COLUMNS: tl.constexpr = total.shape[0]
    ROWS: tl.constexpr = total.shape[1]
    gate, up = tl.split(tl.permute(tl.reshape(total, [COLUMNS // 16, 2, 8, ROWS]), [0, 2, 3, 1]))
    if ACTIVATION == "swigluoai":
        gate = tl.minimum(gate, 7.0)
        out = gate * sigmoid(1.702 * gate) * (tl.minimum(tl.maximum(up, -7.0), 7.0) + 1.0)
    else:
        out = activate(gate, ACTIVATION) * up
    return tl.reshape(out, [COLUMNS // 2, ROWS])


@triton.jit
def _find_rows(
    tile, num_rows, ids_ptr, map_ptr, order_ptr, tiles_ptr, ACTIVATION: tl.constexpr,
    IDS: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The tile's expert, its number of rows, and where each is in x and in the result."""
    row = tl.arange(0, ROWS)[None, :]
    if tiles_ptr is not None:  # as `expert_product_kernel` reads them
        record_ptr = tiles_ptr + 3 * tile
        expert, count = tl.load(record_ptr), tl.load(record_ptr + 2)
        place = tl.load(record_ptr + 1) + row
        pick = tl.load(order_ptr + place, row < count, other=0)
    elif ids_ptr is not None:  # a tile for each pick
        expert = load_experts(ids_ptr, map_ptr, tile, True, IDS, EXPERTS)
        count, place, pick = (expert >= 0).to(tl.int32), tile + row, tile + row
    else:
        expert, count = tile * 0, num_rows - tile * ROWS
        place, pick = tile * ROWS + row, tile * ROWS + row
    source, target = pick // TOP_K, place
    if ACTIVATION is None:
        source, target = place, pick
    return expert.to(tl.int64), count, source.to(tl.int64), target.to(tl.int64)


@triton.jit
def _join_splits(total, squares, parts_ptr, arrivals_ptr, NORM: tl.constexpr):
    """The last program to arrive adds all parts, in their own order, so the bits never vary."""
    COLUMNS: tl.constexpr = total.shape[0]
    ROWS: tl.constexpr = total.shape[1]
    SIZE: tl.constexpr = (COLUMNS + 1) * ROWS
    splits, row = tl.num_programs(1), tl.arange(0, ROWS)[None, :]
    parts_ptr += tl.program_id(0) * splits * SIZE
    at = (1 + tl.arange(0, COLUMNS)[:, None]) * ROWS + row
    tl.store(parts_ptr + tl.program_id(1) * SIZE + at, total)
    if NORM:
        tl.store(parts_ptr + tl.program_id(1) * SIZE + row, squares)
    tl.debug_barrier()  # One thread announces the stores of all.
    is_last = tl.atomic_add(arrivals_ptr + tl.program_id(0), 1, sem="acq_rel") == splits - 1
    total, squares = tl.zeros_like(total), tl.zeros_like(squares)
    if is_last:
        tl.store(arrivals_ptr + tl.program_id(0), 0)
        for split in range(splits):
            total += tl.load(parts_ptr + split * SIZE + at, cache_modifier=".cg")
            if NORM:
                squares += tl.load(parts_ptr + split * SIZE + row, cache_modifier=".cg")
    return total, squares, is_last


@triton.jit(do_not_specialize=["num_rows"])
def quantised_product_kernel(
    x_ptr, x_scales_ptr, codes_ptr, scales_ptr, zeros_ptr, bias_ptr, norm_ptr, out_ptr,
    ids_ptr, map_ptr, order_ptr, tiles_ptr, parts_ptr, arrivals_ptr,
    num_rows, x_stride, out_stride, eps,
    KIND: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, SCALE_ROWS: tl.constexpr,
    IDS: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    NORM_OFFSET: tl.constexpr, ACTIVATION: tl.constexpr, ADD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BAND: tl.constexpr, PREFETCH: tl.constexpr,
    PAIRED: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """With `x_scales_ptr`, x is FP8 too. BAND tiles of rows cross the weight together, for L2."""
    WIDTH: tl.constexpr = COLUMNS if ACTIVATION is None else COLUMNS // 2
    HEIGHT: tl.constexpr = OUTPUTS if ACTIVATION is None else 2 * OUTPUTS
    PARTS: tl.constexpr = (OUTPUTS + WIDTH - 1) // WIDTH
    CHUNKS: tl.constexpr = (DEPTH + 127) // 128
    WORDS: tl.constexpr = 128 if KIND == "fp8" else 32
    STRIDE: tl.constexpr = DEPTH if KIND == "fp8" else CHUNKS * WORDS
    program, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    tile, part = program // (BAND * PARTS) * BAND + program % BAND, program // BAND % PARTS
    first, last = split * CHUNKS // splits, (split + 1) * CHUNKS // splits
    if DEPENDENT and PREFETCH > 0:
        thread = tl.arange(0, 128)
        start = _weight_rows(part * COLUMNS + thread, OUTPUTS, ACTIVATION).to(tl.int64) * STRIDE
        words = tl.minimum(tl.minimum(last, first + PREFETCH) * WORDS, STRIDE) - first * WORDS
        size = tl.where(thread < COLUMNS, words * (1 if KIND == "fp8" else 2), 0)
        prefetch_to_l2(codes_ptr + start + first * WORDS, size)
    follow_previous_kernel(DEPENDENT)

    expert, count, source, target = _find_rows(
        tile, num_rows, ids_ptr, map_ptr, order_ptr, tiles_ptr,
        ACTIVATION, IDS, EXPERTS, TOP_K, ROWS,
    )  # fmt: skip
    if count <= 0:
        return
    weight_row = _weight_rows(part * COLUMNS + tl.arange(0, COLUMNS)[:, None], OUTPUTS, ACTIVATION)
    word, k = tl.arange(0, WORDS)[None, :], tl.arange(0, 128)[:, None]
    code_ptrs = codes_ptr + (expert * HEIGHT + weight_row) * STRIDE + word  # [COLUMNS, WORDS]
    x_ptrs, in_x = x_ptr + source * x_stride + k, tl.arange(0, ROWS)[None, :] < count
    scale_row = weight_row // SCALE_ROWS * GROUPS
    scales_ptr += expert * ((HEIGHT + SCALE_ROWS - 1) // SCALE_ROWS * GROUPS)
    if zeros_ptr is not None:
        zeros_ptr += expert * (HEIGHT * GROUPS)

    total, squares = tl.zeros([COLUMNS, ROWS], tl.float32), tl.zeros([128, ROWS], tl.float32)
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
            weights = tl.load(code_ptrs + chunk * WORDS, word < left, other=0.0)
            if x_scales_ptr is None:
                weights = decode_fp8(weights, x.dtype, PAIRED)
        if KIND == "fp8" and GROUP > 0:
            scale = tl.load(scales_ptr + scale_row + chunk)
            if x_scales_ptr is not None:
                scale *= tl.load(x_scales_ptr + source * GROUPS + chunk, in_x, other=0.0)
            total += tl.dot(weights, x, input_precision="ieee") * scale
        else:
            total = tl.dot(weights, x, total, input_precision="ieee")

    squares, is_last = tl.sum(squares, axis=0, keep_dims=True), splits == 1
    if splits > 1:
        NORM: tl.constexpr = norm_ptr is not None
        total, squares, is_last = _join_splits(total, squares, parts_ptr, arrivals_ptr, NORM)
    if KIND == "fp8" and GROUP == 0:
        total *= tl.load(scales_ptr + scale_row)
        if x_scales_ptr is not None:
            total *= tl.load(x_scales_ptr + source, in_x, other=0.0)
    if norm_ptr is not None:
        total *= tl.rsqrt(squares / DEPTH + eps)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + expert * HEIGHT + weight_row).to(tl.float32)
    if ACTIVATION is not None:
        total = _gate(total, ACTIVATION)
    output = part * WIDTH + tl.arange(0, WIDTH)[:, None]
    out_ptrs, exists = out_ptr + target * out_stride + output, in_x & (output < OUTPUTS) & is_last
    if ADD:
        total += tl.load(out_ptrs, exists).to(tl.float32)
    tl.store(out_ptrs, total, exists)
