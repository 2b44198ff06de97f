"""The shrink: each token's x times its adapter's A, for all parts of a weight in one launch.

The grid is (M tile and tile of the parts' ranks, split of K, which of the M tile's adapters).
Rows of tokens without an adapter are not written.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.lora.adapters import experts_of
from vllm_plugin.ops.lora.slots import NO_SLOT, load_slots, matrix_index, next_slot
from vllm_plugin.ops.lora.tiles import LoraTile
from vllm_plugin.ops.matmul.input_norm import NO_NORM, InputNorm
from vllm_plugin.ops.pdl import pdl_wait_and_trigger, prefetch_to_l2
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import ceil_div, next_power_of_2


@triton.jit
def _work_tile(PARTS: tl.constexpr, RANK: tl.constexpr, BLOCK_R: tl.constexpr):
    """Return this program's M tile, its part, and its first row of that part's A."""
    R_TILES: tl.constexpr = (RANK + BLOCK_R - 1) // BLOCK_R
    index = tl.program_id(0)
    return index // (R_TILES * PARTS), index // R_TILES % PARTS, index % R_TILES * BLOCK_R


@triton.jit
def _own_slot(slots):
    slot = next_slot(slots, -1)
    for _ in range(tl.program_id(2)):
        slot = next_slot(slots, slot)
    return slot


@triton.jit
def _pick(values, index):
    value = values[0]
    for each in tl.static_range(1, len(values)):
        value = tl.where(index == each, values[each], value)
    return value


@triton.jit
def _shrink_tile(
    x_ptrs, norm_ptr, a_ptr, out_ptrs, is_its, first_rank, K,
    NORM_OFFSET: tl.constexpr, RANK: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Multiply rows of x by one A, over this program's split of K. `is_its` is [BLOCK_M, 1]."""
    rank = first_rank + tl.arange(0, BLOCK_R)[None, :]
    a_ptrs = a_ptr + tl.minimum(rank, RANK - 1).to(tl.int64) * K
    steps = tl.cdiv(tl.cdiv(K, BLOCK_K), tl.num_programs(1))
    acc = tl.zeros([is_its.shape[0], BLOCK_R], tl.float32)
    for step in range(steps):
        k = (tl.program_id(1) * steps + step) * BLOCK_K + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptrs + k[None, :], is_its & (k[None, :] < K), other=0.0)  # [BLOCK_M, BLOCK_K]
        a = tl.load(a_ptrs + k[:, None], k[:, None] < K, other=0.0)  # [BLOCK_K, BLOCK_R]
        if norm_ptr is not None:
            norm_weight = tl.load(norm_ptr + k[None, :], k[None, :] < K, other=0.0).to(tl.float32)
            x = (x.to(tl.float32) * (norm_weight + NORM_OFFSET)).to(x.dtype)
        acc = tl.dot(x, a.to(x.dtype), acc, input_precision="ieee")
    tl.store(out_ptrs + rank, acc, is_its & (rank < RANK))


@triton.jit
def _prefetch_b(b_ptr, slot, size, THREADS: tl.constexpr):
    """Prefetch this split's share of a B of `size` elements, which are a multiple of 16 bytes."""
    BYTES: tl.constexpr = b_ptr.dtype.element_ty.primitive_bitwidth // 8
    share = tl.cdiv(size, 8 * THREADS * tl.num_programs(1)) * 8
    start = (tl.program_id(1) * THREADS + tl.arange(0, THREADS)) * share
    prefetch_to_l2(
        b_ptr + slot.to(tl.int64) * size + start, tl.minimum(size - start, share) * BYTES
    )


@triton.jit(do_not_specialize=["M"])
def lora_shrink_kernel(
    x_ptr, norm_ptr, a_ptrs, slots_ptr, out_ptr, b_ptrs, b_sizes, M, K, x_stride, num_slots,
    NORM_OFFSET: tl.constexpr, RANK: tl.constexpr, THREADS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Shrink x, times the norm's weight if there is one, but without the norm's division."""
    pdl_wait_and_trigger(USE_PDL)
    m_tile, part, first_rank = _work_tile(len(a_ptrs), RANK, BLOCK_R)
    token = m_tile.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    slots = load_slots(slots_ptr, token, token < M, num_slots)
    slot = _own_slot(slots)
    if slot != NO_SLOT:
        if b_ptrs is not None:  # noqa: SIM102
            if first_rank == 0:
                _prefetch_b(_pick(b_ptrs, part), slot, _pick(b_sizes, part), THREADS)
        a_ptr = _pick(a_ptrs, part) + slot.to(tl.int64) * RANK * K
        out_ptrs = out_ptr + ((token + tl.program_id(1) * M) * len(a_ptrs) + part) * RANK
        _shrink_tile(
            x_ptr + token * x_stride, norm_ptr, a_ptr, out_ptrs, slots == slot, first_rank, K,
            NORM_OFFSET, RANK, BLOCK_R, BLOCK_K,
        )  # fmt: skip


@triton.jit
def lora_grouped_shrink_kernel(
    x_ptr, a_ptrs, slots_ptr, order_ptr, tiles_ptr, out_ptr, K, x_stride, num_slots, experts,
    TOP_K: tl.constexpr, BY_TOKEN: tl.constexpr, RANK: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Shrink the M tiles of a grouped matmul. The result's rows are in the order sorted by expert.

    So are those of x, unless they are BY_TOKEN.
    """
    pdl_wait_and_trigger(USE_PDL)
    m_tile, part, first_rank = _work_tile(len(a_ptrs), RANK, BLOCK_R)
    record_ptr, offs_m = tiles_ptr + 3 * m_tile, tl.arange(0, BLOCK_M)[:, None]
    expert, first, count = tl.load(record_ptr), tl.load(record_ptr + 1), tl.load(record_ptr + 2)
    row = (first + offs_m).to(tl.int64)
    token = (tl.load(order_ptr + row, offs_m < count, other=0) // TOP_K).to(tl.int64)
    slots = load_slots(slots_ptr, token, offs_m < count, num_slots)
    slot = _own_slot(slots)
    if slot != NO_SLOT:
        a_ptr = _pick(a_ptrs, part) + matrix_index(slot, expert, experts) * RANK * K
        x_ptrs = x_ptr + (token if BY_TOKEN else row) * x_stride
        out_ptrs = out_ptr + (row * len(a_ptrs) + part) * RANK
        _shrink_tile(
            x_ptrs, None, a_ptr, out_ptrs, slots == slot, first_rank, K, 0.0, RANK, BLOCK_R, BLOCK_K
        )


def _layout(
    runtime: Runtime, tile: LoraTile, a: Sequence[torch.Tensor], m_tiles: int, tokens: int
) -> tuple[tuple[int, int, int], dict[str, Any]]:
    """Return the grid and the options of either kernel."""
    rank = a[0].shape[-2]
    block_r = min(max(next_power_of_2(rank), 16), 64)
    most_adapters = min(len(a[0]), tokens, tile.rows)  # in one M tile
    grid = m_tiles * len(a) * ceil_div(rank, block_r), tile.splits, most_adapters
    stage_bytes = (tile.rows + block_r) * tile.depth * a[0].element_size()
    room = runtime.limits.shared_memory // 2  # The matmul runs beside it.
    stages = max(1, min(tile.stages, room // stage_bytes))
    sizes = {"RANK": rank, "BLOCK_M": tile.rows, "BLOCK_R": block_r, "BLOCK_K": tile.depth}
    return grid, {**sizes, "num_warps": tile.warps, "num_stages": stages, **runtime.launch_options}


def launch_shrink(
    runtime: Runtime,
    x: torch.Tensor,
    a: Sequence[torch.Tensor],
    slots: torch.Tensor,
    norm: InputNorm = NO_NORM,
    prefetch: Sequence[torch.Tensor] = (),
) -> torch.Tensor:
    """Return fp32 partials of [splits, M, parts * rank]. `prefetch` is B, to be brought into L2."""
    (m, k), rank = x.shape, a[0].shape[-2]
    tile = runtime.tiles.lora(m, x.dtype, runtime.limits)
    shrunk = x.new_empty((tile.splits, m, len(a) * rank), dtype=torch.float32)
    grid, options = _layout(runtime, tile, a, ceil_div(m, tile.rows), m)
    b = b_sizes = None
    if prefetch and rank % 8 == 0 and runtime.limits.dependent_launch:
        b, b_sizes = tuple(prefetch), tuple(part.shape[-2] * rank for part in prefetch)
    lora_shrink_kernel[grid](
        x, norm.weight, tuple(a), slots, shrunk, b, b_sizes, m, k, x.stride(0), len(a[0]),
        NORM_OFFSET=norm.offset, THREADS=32 * tile.warps, **options,
    )  # fmt: skip
    return shrunk


def launch_grouped_shrink(
    runtime: Runtime,
    tile: LoraTile,
    x: torch.Tensor,
    a: Sequence[torch.Tensor],
    slots: torch.Tensor,
    order: torch.Tensor,
    tiles: torch.Tensor,
    *,
    by_token: bool,
) -> torch.Tensor:
    """Return fp32 [1, top-k ids, parts * rank], for what `sort_by_expert` gave for `tile.rows`."""
    shrunk = x.new_empty((1, len(order), len(a) * a[0].shape[-2]), dtype=torch.float32)
    (programs, _, adapters), options = _layout(runtime, tile, a, len(tiles) // 3, len(slots))
    lora_grouped_shrink_kernel[programs, 1, adapters](
        x, tuple(a), slots, order, tiles, shrunk,
        x.shape[1], x.stride(0), len(a[0]), experts_of(a[0]),
        TOP_K=len(order) // len(slots), BY_TOKEN=by_token, **options,
    )  # fmt: skip
    return shrunk
