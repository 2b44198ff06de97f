"""Experts for many tokens: picks are sorted by expert, and each tile holds one expert's.

A tile's record is (expert, first place in the order, picks). Nothing is atomic, so the same batch
always gives the same bits.
"""

import triton
import triton.language as tl

from vllm_plugin.ops.activation.kernels import activate
from vllm_plugin.ops.moe.gemv import load_experts
from vllm_plugin.ops.pdl import follow_previous_kernel


def most_tiles(picks: int, experts: int, rows: int) -> int:
    return picks // rows + min(experts, picks)


@triton.jit
def _first_record(earlier_picks, expert, rows):
    """`most_tiles` of the earlier experts, which needs no count for each of them."""
    return earlier_picks // rows + tl.minimum(expert, earlier_picks)


@triton.jit(do_not_specialize=["num_picks", "num_tiles", "rows"])
def group_picks_kernel(
    ids_ptr, map_ptr, order_ptr, tiles_ptr, num_picks, num_tiles, rows,
    IDS: tl.constexpr, EXPERTS: tl.constexpr, CHUNK: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """One program an expert. It writes every record up to the next expert's, spare ones empty."""
    expert, chunk = tl.program_id(0), tl.arange(0, CHUNK)
    follow_previous_kernel(DEPENDENT)

    earlier = tl.zeros([CHUNK], tl.int32)
    for base in range(0, num_picks, CHUNK):
        chosen = load_experts(
            ids_ptr, map_ptr, base + chunk, base + chunk < num_picks, IDS, EXPERTS
        )
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for base in range(0, num_picks, CHUNK):
        chosen = load_experts(
            ids_ptr, map_ptr, base + chunk, base + chunk < num_picks, IDS, EXPERTS
        )
        is_ours = (chosen == expert).to(tl.int32)
        tl.store(order_ptr + end + tl.cumsum(is_ours) - 1, base + chunk, chosen == expert)
        end += tl.sum(is_ours)

    first = _first_record(start, expert, rows)
    last = tl.where(expert == EXPERTS - 1, num_tiles, _first_record(end, expert + 1, rows))
    for base in range(first, last, 128):
        record = base + tl.arange(0, 128)
        place = start + (record - first) * rows
        tl.store(tiles_ptr + 3 * record, expert, record < last)
        tl.store(tiles_ptr + 3 * record + 1, place, record < last)
        tl.store(tiles_ptr + 3 * record + 2, tl.minimum(end - place, rows), record < last)


@triton.jit
def expert_product_kernel(
    x_ptr, weight_ptr, order_ptr, tiles_ptr, out_ptr, x_stride, weight_strides,
    TOP_K: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """The gated product goes from tokens to sorted places, and the other from there to picks.

    The weight is the matrix unit's left operand, so a tile of few tokens wastes little.
    """
    PARTS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    record_ptr = tiles_ptr + tl.program_id(0) // PARTS * 3
    column = tl.program_id(0) % PARTS * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    follow_previous_kernel(DEPENDENT)
    expert, first, count = tl.load(record_ptr), tl.load(record_ptr + 1), tl.load(record_ptr + 2)
    if count <= 0:
        return

    row = tl.arange(0, ROWS)[None, :]
    place = (first + row).to(tl.int64)
    pick = tl.load(order_ptr + place, row < count, other=0).to(tl.int64)
    source, target = pick // TOP_K, place
    if ACTIVATION is None:
        source, target = place, pick
    weight_k, x_k = tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH)[:, None]
    x_ptrs = x_ptr + source * x_stride + x_k  # [DEPTH, ROWS]
    weight_row = tl.minimum(column, OUTPUTS - 1).to(tl.int64)
    weight_ptrs = weight_ptr + expert.to(tl.int64) * weight_strides[0]
    weight_ptrs += weight_row * weight_strides[1] + weight_k  # [COLUMNS, DEPTH]
    to_up = tl.cast(OUTPUTS, tl.int64) * weight_strides[1]

    total, up = tl.zeros([COLUMNS, ROWS], tl.float32), tl.zeros([COLUMNS, ROWS], tl.float32)
    for base in range(0, INPUTS, DEPTH):
        left = DEPTH if INPUTS % DEPTH == 0 else INPUTS - base
        x = tl.load(x_ptrs + base, (row < count) & (x_k < left), other=0.0)
        weights = tl.load(weight_ptrs + base, weight_k < left, other=0.0)
        total = tl.dot(weights, x, total, input_precision="ieee")
        if ACTIVATION is not None:
            weights = tl.load(weight_ptrs + to_up + base, weight_k < left, other=0.0)
            up = tl.dot(weights, x, up, input_precision="ieee")
    if ACTIVATION is not None:
        total = activate(total, ACTIVATION) * up
    tl.store(out_ptr + target * OUTPUTS + column, total, (row < count) & (column < OUTPUTS))


@triton.jit(do_not_specialize=["num_tokens"])
def sum_picks_kernel(
    picks_ptr, ids_ptr, map_ptr, weights_ptr, out_ptr, num_tokens, out_stride,
    IDS: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, HIDDEN: tl.constexpr,
    ADD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    out_ptrs, mask = out_ptr + token * out_stride + column, (token < num_tokens) & (column < HIDDEN)
    follow_previous_kernel(DEPENDENT)

    total = tl.load(out_ptrs, mask).to(tl.float32) if ADD else tl.zeros([ROWS, COLUMNS], tl.float32)
    for choice in tl.static_range(TOP_K):
        pick = token * TOP_K + choice
        used = load_experts(ids_ptr, map_ptr, pick, token < num_tokens, IDS, EXPERTS) >= 0
        share = tl.load(weights_ptr + pick, used, other=0.0).to(tl.float32)
        total += share * tl.load(picks_ptr + pick * HIDDEN + column, mask & used, other=0.0)
    tl.store(out_ptrs, total, mask)
