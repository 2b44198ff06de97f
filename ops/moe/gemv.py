"""Experts as GEMVs, for so few tokens that they seldom share one.

Each top-k id reads its expert's weights. A top-k index is token * TOP_K + rank.
"""

import triton
import triton.language as tl

from vllm_plugin.ops.moe.gate_up import gate_rows, gate_up_epilogue
from vllm_plugin.ops.pdl import pdl_wait_and_trigger


@triton.jit
def load_expert_ids(ids_ptr, map_ptr, topk_index, exists, IDS: tl.constexpr, EXPERTS: tl.constexpr):
    """Load top-k ids as indices into this rank's weights, with -1 where one adds nothing."""
    expert = tl.load(ids_ptr + topk_index, exists, other=-1)
    if map_ptr is not None:
        expert = tl.load(map_ptr + expert, (expert >= 0) & (expert < IDS), other=-1)
    return tl.where((expert >= 0) & (expert < EXPERTS), expert, -1).to(tl.int32)


@triton.jit
def load_topk_weights(topk_weights_ptr, topk_index, used):
    """Load the weights of the experts' results. Without a pointer, their inputs had them."""
    if topk_weights_ptr is None:
        topk_weight = used.to(tl.float32)
    else:
        topk_weight = tl.load(topk_weights_ptr + topk_index, used, other=0.0).to(tl.float32)
    return topk_weight


@triton.jit
def gate_up_gemv_kernel(
    x_ptr, w13_ptr, bias_ptr, ids_ptr, map_ptr, input_weights_ptr, intermediate_ptr,
    x_stride, w13_strides,
    IDS: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, UP_OFFSET: tl.constexpr,
    HIDDEN: tl.constexpr, INTERMEDIATE: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Compute the activation for one top-k id. The grid is (N tile, top-k index)."""
    topk_index, offs_k = tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK_K)[None, :]
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    pdl_wait_and_trigger(USE_PDL)

    expert = load_expert_ids(ids_ptr, map_ptr, topk_index, True, IDS, EXPERTS)
    if expert >= 0:
        gate_ptrs = w13_ptr + expert.to(tl.int64) * w13_strides[0]
        gate_row = gate_rows(offs_n, INTERMEDIATE, UP_OFFSET)
        gate_ptrs += gate_row * w13_strides[1]
        up_ptrs = gate_ptrs + tl.cast(UP_OFFSET, tl.int64) * w13_strides[1]
        gate, up = (
            tl.zeros([BLOCK_N, BLOCK_K], tl.float32),
            tl.zeros([BLOCK_N, BLOCK_K], tl.float32),
        )
        for k_start in tl.range(0, HIDDEN, BLOCK_K, loop_unroll_factor=4):
            at = k_start + offs_k
            x = tl.load(x_ptr + topk_index // TOP_K * x_stride + at, at < HIDDEN, 0.0).to(
                tl.float32
            )
            gate += x * tl.load(gate_ptrs + at, at < HIDDEN, 0.0, eviction_policy="evict_first")
            if UP_OFFSET != 0:
                up += x * tl.load(up_ptrs + at, at < HIDDEN, 0.0, eviction_policy="evict_first")
        gate_sum, up_sum = tl.sum(gate, 1, keep_dims=True), tl.sum(up, 1, keep_dims=True)
        out = gate_up_epilogue(
            gate_sum, up_sum, bias_ptr, input_weights_ptr, expert, topk_index, gate_row,
            INTERMEDIATE, UP_OFFSET, ACTIVATION,
        )  # fmt: skip
        tl.store(intermediate_ptr + topk_index * INTERMEDIATE + offs_n, out, offs_n < INTERMEDIATE)


@triton.jit
def down_gemv_kernel(
    intermediate_ptr, w2_ptr, bias_ptr, ids_ptr, map_ptr, topk_weights_ptr, out_ptr,
    out_stride, w2_strides,
    IDS: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr, INTERMEDIATE: tl.constexpr, ADD: tl.constexpr, BLOCK_TOP_K: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Compute a token's down projections, all at once, and their weighted sum.

    The grid is (N tile, token).
    """
    token, offs_k = tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK_K)[None, None, :]
    rank = tl.arange(0, BLOCK_TOP_K)[:, None, None]
    topk_index, offs_n = token * TOP_K + rank, tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    pdl_wait_and_trigger(USE_PDL)

    expert = load_expert_ids(ids_ptr, map_ptr, topk_index, rank < TOP_K, IDS, EXPERTS)
    topk_weight = load_topk_weights(topk_weights_ptr, topk_index, expert >= 0)
    weight_ptrs = w2_ptr + expert.to(tl.int64) * w2_strides[0]
    weight_ptrs += tl.minimum(offs_n, HIDDEN - 1).to(tl.int64)[None, :, None] * w2_strides[1]
    sums = tl.zeros([BLOCK_TOP_K, BLOCK_N, BLOCK_K], tl.float32)
    for k_start in tl.range(0, INTERMEDIATE, BLOCK_K, loop_unroll_factor=3):
        used = (expert >= 0) & (k_start + offs_k < INTERMEDIATE)
        x = tl.load(
            intermediate_ptr + topk_index * INTERMEDIATE + k_start + offs_k, used, other=0.0
        ).to(tl.float32)
        sums += x * tl.load(
            weight_ptrs + k_start + offs_k, used, 0.0, eviction_policy="evict_first"
        )

    if bias_ptr is not None:  # into one of the partial sums along K
        column = offs_n[None, :, None]
        bias_ptrs = bias_ptr + expert.to(tl.int64) * HIDDEN + column
        bias = tl.load(bias_ptrs, (expert >= 0) & (column < HIDDEN), other=0.0).to(tl.float32)
        sums += tl.where(offs_k == 0, bias, 0.0)
    acc = tl.sum(tl.sum(sums * topk_weight, axis=2), axis=0)
    out_ptrs = out_ptr + token * out_stride + offs_n
    if ADD:
        acc += tl.load(out_ptrs, offs_n < HIDDEN).to(tl.float32)
        tl.debug_barrier()  # Several warps read each output, and one writes it.
    tl.store(out_ptrs, acc, offs_n < HIDDEN)
