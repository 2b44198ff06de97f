"""Experts as a grouped matmul: top-k ids are sorted by expert, and an M tile has one expert.

A tile's record is (expert, first index in the sorted order, rows). Nothing is atomic, so the same
batch always gives the same bits.
"""

import triton
import triton.language as tl

from vllm_plugin.ops.lora.epilogue import expand, token_slots
from vllm_plugin.ops.moe.gate_up import add_expert_bias, gate_rows, gate_up_epilogue
from vllm_plugin.ops.moe.gemv import load_expert_ids, load_topk_weights
from vllm_plugin.ops.pdl import pdl_wait_and_trigger


def max_tiles(num_ids: int, experts: int, block_m: int) -> int:
    """Return an upper bound on the M tiles of `num_ids` top-k ids."""
    return num_ids // block_m + min(experts, num_ids)


@triton.jit
def _first_record(earlier_ids, expert, block_m):
    """Compute `max_tiles` of the earlier experts, which needs no count for each of them."""
    return earlier_ids // block_m + tl.minimum(expert, earlier_ids)


@triton.jit(do_not_specialize=["num_ids", "num_tiles", "block_m"])
def sort_by_expert_kernel(
    ids_ptr, map_ptr, order_ptr, tiles_ptr, num_ids, num_tiles, block_m,
    IDS: tl.constexpr, EXPERTS: tl.constexpr, CHUNK: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Sort the top-k indices by expert, with one program for each expert.

    It writes every record up to the next expert's, and leaves the spare ones empty.
    """
    expert, chunk = tl.program_id(0), tl.arange(0, CHUNK)
    pdl_wait_and_trigger(USE_PDL)

    earlier = tl.zeros([CHUNK], tl.int32)
    for base in range(0, num_ids, CHUNK):
        chosen = load_expert_ids(
            ids_ptr, map_ptr, base + chunk, base + chunk < num_ids, IDS, EXPERTS
        )
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for base in range(0, num_ids, CHUNK):
        chosen = load_expert_ids(
            ids_ptr, map_ptr, base + chunk, base + chunk < num_ids, IDS, EXPERTS
        )
        is_ours = (chosen == expert).to(tl.int32)
        tl.store(order_ptr + end + tl.cumsum(is_ours) - 1, base + chunk, chosen == expert)
        end += tl.sum(is_ours)

    first = _first_record(start, expert, block_m)
    last = tl.where(expert == EXPERTS - 1, num_tiles, _first_record(end, expert + 1, block_m))
    for base in range(first, last, 128):
        record = base + tl.arange(0, 128)
        sorted_index = start + (record - first) * block_m
        tl.store(tiles_ptr + 3 * record, expert, record < last)
        tl.store(tiles_ptr + 3 * record + 1, sorted_index, record < last)
        tl.store(tiles_ptr + 3 * record + 2, tl.minimum(end - sorted_index, block_m), record < last)


@triton.jit
def grouped_matmul_kernel(
    x_ptr, weight_ptr, bias_ptr, input_weights_ptr, order_ptr, tiles_ptr, out_ptr,
    x_stride, weight_strides, lora, RANK: tl.constexpr,
    TOP_K: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    ACTIVATION: tl.constexpr, UP_OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Multiply one M tile by its expert's weight.

    The first matmul reads rows by token and writes them in sorted order. The down projection reads
    those, and writes by top-k index. The weight is the MMA's left operand, so a tile of few tokens
    wastes little. With `lora`, the epilogue expands what was shrunk in sorted order.
    """
    N_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    record_ptr = tiles_ptr + tl.program_id(0) // N_TILES * 3
    offs_n = tl.program_id(0) % N_TILES * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    pdl_wait_and_trigger(USE_PDL)
    expert, first, count = tl.load(record_ptr), tl.load(record_ptr + 1), tl.load(record_ptr + 2)
    if count <= 0:
        return

    offs_m = tl.arange(0, BLOCK_M)[None, :]
    sorted_index = (first + offs_m).to(tl.int64)
    topk_index = tl.load(order_ptr + sorted_index, offs_m < count, other=0).to(tl.int64)
    x_row, out_row = topk_index // TOP_K, sorted_index
    if ACTIVATION is None:
        x_row, out_row = sorted_index, topk_index
    weight_k, x_k = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_K)[:, None]
    x_ptrs = x_ptr + x_row * x_stride + x_k  # [BLOCK_K, BLOCK_M]
    weight_row = gate_rows(offs_n, N, UP_OFFSET)
    weight_ptrs = weight_ptr + expert.to(tl.int64) * weight_strides[0]
    weight_ptrs += weight_row * weight_strides[1] + weight_k  # [BLOCK_N, BLOCK_K]
    up_offset = tl.cast(UP_OFFSET, tl.int64) * weight_strides[1]

    acc, up = tl.zeros([BLOCK_N, BLOCK_M], tl.float32), tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for k_start in range(0, K, BLOCK_K):
        k_left = BLOCK_K if K % BLOCK_K == 0 else K - k_start
        x = tl.load(x_ptrs + k_start, (offs_m < count) & (x_k < k_left), other=0.0)
        weights = tl.load(weight_ptrs + k_start, weight_k < k_left, other=0.0)
        acc = tl.dot(weights, x, acc, input_precision="ieee")
        if UP_OFFSET != 0:
            weights = tl.load(weight_ptrs + up_offset + k_start, weight_k < k_left, other=0.0)
            up = tl.dot(weights, x, up, input_precision="ieee")
    if lora is not None:
        slots = token_slots(lora, topk_index // TOP_K, offs_m < count)
        gate_row, up_row = weight_row, weight_row + UP_OFFSET
        if UP_OFFSET == 1 and len(lora[3]) == 2:  # Parts are never interleaved.
            gate_row, up_row = weight_row // 2, weight_row // 2 + N
        acc = expand(acc, lora, slots, expert, gate_row, sorted_index, 0, RANK, 1, 1, True)
        if UP_OFFSET != 0:
            up = expand(up, lora, slots, expert, up_row, sorted_index, 0, RANK, 1, 1, True)
    if ACTIVATION is None:
        acc = add_expert_bias(acc, bias_ptr, expert, weight_row, N)
    else:
        acc = gate_up_epilogue(
            acc, up, bias_ptr, input_weights_ptr, expert, topk_index, weight_row,
            N, UP_OFFSET, ACTIVATION,
        )  # fmt: skip
    tl.store(out_ptr + out_row * N + offs_n, acc, (offs_m < count) & (offs_n < N))


@triton.jit(do_not_specialize=["num_tokens"])
def combine_experts_kernel(
    results_ptr, ids_ptr, map_ptr, topk_weights_ptr, out_ptr, num_tokens, out_stride,
    IDS: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, HIDDEN: tl.constexpr,
    ADD: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Sum each token's expert results, times their top-k weights."""
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    out_ptrs, mask = out_ptr + token * out_stride + offs_n, (token < num_tokens) & (offs_n < HIDDEN)
    pdl_wait_and_trigger(USE_PDL)

    acc = (
        tl.load(out_ptrs, mask).to(tl.float32) if ADD else tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    )
    for rank in tl.static_range(TOP_K):
        topk_index = token * TOP_K + rank
        used = load_expert_ids(ids_ptr, map_ptr, topk_index, token < num_tokens, IDS, EXPERTS) >= 0
        topk_weight = load_topk_weights(topk_weights_ptr, topk_index, used)
        acc += topk_weight * tl.load(
            results_ptr + topk_index * HIDDEN + offs_n, mask & used, other=0.0
        )
    tl.store(out_ptrs, acc, mask)
