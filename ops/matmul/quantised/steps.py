"""The product kernel's steps around its loop: which rows a program has, and what joins them."""

import triton
import triton.language as tl

from vllm_plugin.ops.activation.kernels import activate, sigmoid
from vllm_plugin.ops.fp8 import scale_to_fit, to_codes
from vllm_plugin.ops.moe.gemv import load_experts


@triton.jit
def weight_rows(index, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr):
    """A gate's partner is 8 rows on, in the same thread. Past the end, the last output repeats."""
    if ACTIVATION is None:
        row = tl.minimum(index, OUTPUTS - 1)
    else:
        row = tl.minimum(index // 16 * 8 + index % 8, OUTPUTS - 1) + index // 8 % 2 * OUTPUTS
    return row


@triton.jit
def apply_gate(total, ACTIVATION: tl.constexpr):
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
def round_blocks(total, scale_ptrs, first_block, exists, BLOCKS: tl.constexpr):
    """Codes for whole blocks of outputs. It stores their scales, of which a row has BLOCKS."""
    blocks = tl.reshape(total, [total.shape[0] // 128, 128, total.shape[1]])
    scale = scale_to_fit(tl.max(tl.abs(blocks), axis=1))
    block = first_block + tl.arange(0, scale.shape[0])[:, None]
    tl.store(scale_ptrs + block, scale, exists & (block < BLOCKS))
    return tl.reshape(to_codes(blocks, scale[:, None, :]), total.shape)


@triton.jit
def times_block_scale(
    x_scale, block_ptr, TO_PARTNER: tl.constexpr, GROUPS: tl.constexpr, COLUMNS: tl.constexpr
):
    """For a tile that lies in one block of the weight, or in one of gates and one of partners."""
    scale = x_scale * tl.load(block_ptr)
    if TO_PARTNER > 0:
        partner = x_scale * tl.load(block_ptr + TO_PARTNER // 128 * GROUPS)
        scale = tl.where(tl.arange(0, COLUMNS)[None, :] & 8 == 0, scale, partner)
    return scale


@triton.jit
def find_rows(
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
def join_splits(total, squares, parts_ptr, arrivals_ptr, NORM: tl.constexpr):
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
