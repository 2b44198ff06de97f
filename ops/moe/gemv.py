"""Experts for so few tokens that they seldom share one: each pick reads its expert's weights.

A pick is one of a token's top-k choices, numbered token * TOP_K + k.
"""

import triton
import triton.language as tl

from vllm_plugin.ops.activation.kernels import activate
from vllm_plugin.ops.pdl import follow_previous_kernel


@triton.jit
def load_experts(ids_ptr, map_ptr, pick, exists, IDS: tl.constexpr, EXPERTS: tl.constexpr):
    """Each pick's place in the weights, or -1 where it adds nothing."""
    expert = tl.load(ids_ptr + pick, exists, other=-1)
    if map_ptr is not None:
        expert = tl.load(map_ptr + expert, (expert >= 0) & (expert < IDS), other=-1)
    return tl.where((expert >= 0) & (expert < EXPERTS), expert, -1).to(tl.int32)


@triton.jit
def gate_pick_kernel(
    x_ptr, w13_ptr, ids_ptr, map_ptr, inner_ptr, x_stride, w13_strides,
    IDS: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr, INNER: tl.constexpr, ACTIVATION: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """The grid is (COLUMNS inner channels, pick)."""
    pick, k = tl.program_id(1).to(tl.int64), tl.arange(0, DEPTH)[None, :]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    follow_previous_kernel(DEPENDENT)

    expert = load_experts(ids_ptr, map_ptr, pick, True, IDS, EXPERTS)
    if expert >= 0:
        gate_ptrs = w13_ptr + expert.to(tl.int64) * w13_strides[0]
        gate_ptrs += tl.minimum(column, INNER - 1).to(tl.int64) * w13_strides[1]
        up_ptrs = gate_ptrs + tl.cast(INNER, tl.int64) * w13_strides[1]
        gate, up = tl.zeros([COLUMNS, DEPTH], tl.float32), tl.zeros([COLUMNS, DEPTH], tl.float32)
        for base in tl.range(0, HIDDEN, DEPTH, loop_unroll_factor=4):
            at = base + k
            x = tl.load(x_ptr + pick // TOP_K * x_stride + at, at < HIDDEN, 0.0).to(tl.float32)
            gate += x * tl.load(gate_ptrs + at, at < HIDDEN, 0.0, eviction_policy="evict_first")
            up += x * tl.load(up_ptrs + at, at < HIDDEN, 0.0, eviction_policy="evict_first")
        out = activate(tl.sum(gate, 1, keep_dims=True), ACTIVATION) * tl.sum(up, 1, keep_dims=True)
        tl.store(inner_ptr + pick * INNER + column, out, column < INNER)


@triton.jit
def project_and_sum_kernel(
    inner_ptr, w2_ptr, ids_ptr, map_ptr, weights_ptr, out_ptr, out_stride, w2_strides,
    IDS: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr, INNER: tl.constexpr, ADD: tl.constexpr,
    PICKS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """The grid is (COLUMNS outputs, token). A program reads all of its token's experts at once."""
    token, k = tl.program_id(1).to(tl.int64), tl.arange(0, DEPTH)[None, None, :]
    choice = tl.arange(0, PICKS)[:, None, None]
    pick, column = token * TOP_K + choice, tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    follow_previous_kernel(DEPENDENT)

    expert = load_experts(ids_ptr, map_ptr, pick, choice < TOP_K, IDS, EXPERTS)
    share = tl.load(weights_ptr + pick, expert >= 0, other=0.0).to(tl.float32)
    weight_ptrs = w2_ptr + expert.to(tl.int64) * w2_strides[0]
    weight_ptrs += tl.minimum(column, HIDDEN - 1).to(tl.int64)[None, :, None] * w2_strides[1]
    sums = tl.zeros([PICKS, COLUMNS, DEPTH], tl.float32)
    for base in tl.range(0, INNER, DEPTH, loop_unroll_factor=3):
        used = (expert >= 0) & (base + k < INNER)
        x = tl.load(inner_ptr + pick * INNER + base + k, used, other=0.0).to(tl.float32)
        sums += x * tl.load(weight_ptrs + base + k, used, 0.0, eviction_policy="evict_first")

    total = tl.sum(tl.sum(sums * share, axis=2), axis=0)
    out_ptrs = out_ptr + token * out_stride + column
    if ADD:
        total += tl.load(out_ptrs, column < HIDDEN).to(tl.float32)
        tl.debug_barrier()  # Several warps read each output, and one writes it.
    tl.store(out_ptrs, total, column < HIDDEN)
