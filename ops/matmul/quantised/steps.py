"""The quantised kernel's steps around its main loop: row lookup, block scales and split-K."""

import triton
import triton.language as tl

from vllm_plugin.ops.moe.gemv import load_expert_ids


@triton.jit
def times_block_scale(
    x_scale, block_ptr, UP_OFFSET: tl.constexpr, GROUPS: tl.constexpr, BLOCK_N: tl.constexpr
):
    """Multiply by the weight's scale, for a tile within one block, or one of gate and one of up."""
    scale = x_scale * tl.load(block_ptr)
    if UP_OFFSET > 0:
        up_scale = x_scale * tl.load(block_ptr + UP_OFFSET // 128 * GROUPS)
        scale = tl.where(tl.arange(0, BLOCK_N)[None, :] & 8 == 0, scale, up_scale)
    return scale


@triton.jit
def find_rows(
    tile, M, ids_ptr, map_ptr, order_ptr, tiles_ptr, ACTIVATION: tl.constexpr,
    IDS: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    """Return an M tile's expert, its number of rows, and where each is in x and in the result."""
    row = tl.arange(0, BLOCK_M)[None, :]
    if tiles_ptr is not None:  # as `grouped_matmul_kernel` reads them
        record_ptr = tiles_ptr + 3 * tile
        expert, count = tl.load(record_ptr), tl.load(record_ptr + 2)
        sorted_index = tl.load(record_ptr + 1) + row
        topk_index = tl.load(order_ptr + sorted_index, row < count, other=0)
    elif ids_ptr is not None:  # a tile for each top-k id
        expert = load_expert_ids(ids_ptr, map_ptr, tile, True, IDS, EXPERTS)
        count, sorted_index, topk_index = (expert >= 0).to(tl.int32), tile + row, tile + row
    else:
        expert, count = tile * 0, M - tile * BLOCK_M
        sorted_index, topk_index = tile * BLOCK_M + row, tile * BLOCK_M + row
    x_row, out_row = topk_index // TOP_K, sorted_index
    if ACTIVATION is None:
        x_row, out_row = sorted_index, topk_index
    return expert.to(tl.int64), count, x_row.to(tl.int64), out_row.to(tl.int64)


@triton.jit
def reduce_split_k(acc, squares, partials_ptr, semaphores_ptr, NORM: tl.constexpr):
    """Store this split's partials. The last program to arrive reduces them all.

    It adds them in the order of the splits, so the bits never vary.
    """
    BLOCK_N: tl.constexpr = acc.shape[0]
    BLOCK_M: tl.constexpr = acc.shape[1]
    SIZE: tl.constexpr = (BLOCK_N + 1) * BLOCK_M
    splits, row = tl.num_programs(1), tl.arange(0, BLOCK_M)[None, :]
    partials_ptr += tl.program_id(0) * splits * SIZE
    at = (1 + tl.arange(0, BLOCK_N)[:, None]) * BLOCK_M + row
    tl.store(partials_ptr + tl.program_id(1) * SIZE + at, acc)
    if NORM:
        tl.store(partials_ptr + tl.program_id(1) * SIZE + row, squares)
    tl.debug_barrier()  # One thread announces the stores of all.
    is_last = tl.atomic_add(semaphores_ptr + tl.program_id(0), 1, sem="acq_rel") == splits - 1
    acc, squares = tl.zeros_like(acc), tl.zeros_like(squares)
    if is_last:
        tl.store(semaphores_ptr + tl.program_id(0), 0)
        for split in range(splits):
            acc += tl.load(partials_ptr + split * SIZE + at, cache_modifier=".cg")
            if NORM:
                squares += tl.load(partials_ptr + split * SIZE + row, cache_modifier=".cg")
    return acc, squares, is_last
