"""The expand as a matmul's epilogue: it adds B times the shrink's result to the accumulator.

Accumulators are fp32 [BLOCK_N, BLOCK_M]. The shrink's result is [SPLITS, M, parts * RANK], whose
partials are summed here, so nothing is atomic.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.lora.adapters import experts_of
from vllm_plugin.ops.lora.slots import NO_SLOT, load_slots, matrix_index, next_slot


class Expansion(NamedTuple):
    """What a kernel needs in order to expand: its argument `lora`, and its constants."""

    lora: tuple[Any, ...] | None = None
    rank: int = 0
    splits: int = 0

    @classmethod
    def of(
        cls, shrunk: torch.Tensor, b: Sequence[torch.Tensor], slots: torch.Tensor
    ) -> "Expansion":
        widths = tuple(part.shape[-2] for part in b)
        lora = slots, len(b[0]), shrunk, tuple(b), widths, experts_of(b[0])
        return cls(lora, b[0].shape[-1], len(shrunk))


NO_EXPANSION = Expansion()


@triton.jit
def token_slots(lora, token, exists):
    return load_slots(lora[0], token, exists, lora[1])


@triton.jit
def _part_of(lora, weight_row):
    widths = lora[4]
    part = tl.zeros(weight_row.shape, tl.int32)
    for index in tl.static_range(len(widths) - 1):
        weight_row -= widths[index]
        part += (weight_row >= 0).to(tl.int32)
    return part


@triton.jit
def _rows_of_b(lora, slot, expert, weight_row, RANK: tl.constexpr):
    """Point to the row of B for each of the weight's rows, in whichever part it lies."""
    b_ptrs, widths, matrix = lora[3], lora[4], matrix_index(slot, expert, lora[5])
    ptrs = b_ptrs[0] + (matrix * widths[0] + weight_row) * RANK
    if len(widths) > 1:  # AMD's compiler cannot select among pointers into different tensors.
        addresses = ptrs.to(tl.int64)
        for index in tl.static_range(1, len(widths)):
            weight_row -= widths[index - 1]
            in_part = b_ptrs[index] + (matrix * widths[index] + weight_row) * RANK
            addresses = tl.where(weight_row >= 0, in_part.to(tl.int64), addresses)
        ptrs = addresses.to(b_ptrs[0].dtype)
        if RANK % 8 == 0:
            ptrs = tl.multiple_of(ptrs, [16, 16])
    return ptrs


@triton.jit
def _load_shrunk(lora, row, column, mask, M, RANK: tl.constexpr, SPLITS: tl.constexpr):
    WIDTH: tl.constexpr = len(lora[4]) * RANK
    shrunk = tl.load(lora[2] + row * WIDTH + column, mask, other=0.0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        shrunk += tl.load(lora[2] + (row + split * M) * WIDTH + column, mask, other=0.0)
    return shrunk


@triton.jit
def expand_one(acc, lora, slot, weight_row, RANK: tl.constexpr, SPLITS: tl.constexpr):
    """Add one token's adapter to an accumulator of [BLOCK_N, 1], without tensor cores."""
    if slot != NO_SLOT:
        b_ptrs, part = _rows_of_b(lora, slot, 0, weight_row, RANK), _part_of(lora, weight_row)
        for start in range(0, RANK, 16):
            rank = start + tl.arange(0, 16)[None, :]
            b = tl.load(b_ptrs + rank, rank < RANK, other=0.0).to(tl.float32)  # [BLOCK_N, 16]
            shrunk = _load_shrunk(lora, 0, part * RANK + rank, rank < RANK, 1, RANK, SPLITS)
            acc += tl.sum(b * shrunk, axis=1, keep_dims=True)
    return acc


@triton.jit
def _pad_with_zeros(operand, WIDTH: tl.constexpr):
    """Widen a tile of 16, 32 or 64 to at least WIDTH by interleaving zeros, which moves no data."""
    for _ in tl.static_range(2):
        if operand.shape[1] < WIDTH:
            operand = tl.interleave(operand, tl.zeros_like(operand))
    return operand


@triton.jit
def expand(
    acc, lora, slots, expert, weight_row, shrunk_row, M,
    RANK: tl.constexpr, SPLITS: tl.constexpr, PARTS: tl.constexpr, AFTER_MATMUL: tl.constexpr,
):  # fmt: skip
    """Add each token's adapter, with one pass on tensor cores for each adapter in the tile.

    `weight_row` is [BLOCK_N, 1], and `slots` and `shrunk_row` are [1, BLOCK_M]. The ranks of the
    parts lie side by side along K, where a row of B is zero outside its own part. A K step is made
    for the PARTS that a tile usually has.

    Below 64, a tile's layout in shared memory depends on its width, and ptxas 12.8 miscompiles two
    matmuls that read different layouts at one address. So AFTER_MATMUL, the operands are 64 wide.
    """
    RANKS: tl.constexpr = PARTS * RANK
    BLOCK_R: tl.constexpr = 1 if RANK == 1 else 16 if RANKS <= 16 else 32 if RANKS <= 32 else 64
    WIDTH: tl.constexpr = 64 if AFTER_MATMUL and lora[3][0].dtype.element_ty != tl.float32 else 0
    part = _part_of(lora, weight_row)
    begin, end = tl.min(part) * RANK, (tl.max(part) + 1) * RANK
    slot = next_slot(slots, -1)
    while slot != NO_SLOT:
        b_ptrs, is_its = _rows_of_b(lora, slot, expert, weight_row, RANK), slots == slot
        for start in tl.range(begin, end, BLOCK_R, num_stages=1):
            column = start + tl.arange(0, BLOCK_R)[None, :]
            rank = column - part * RANK
            b = tl.load(b_ptrs + rank, (rank >= 0) & (rank < RANK), other=0.0)  # [BLOCK_N, BLOCK_R]
            mask = is_its.T & (column < end)
            shrunk = _load_shrunk(lora, shrunk_row.T, column, mask, M, RANK, SPLITS).to(b.dtype)
            if RANK == 1:  # Triton finds no layout for an operand whose rows are contiguous too.
                added = b.to(tl.float32) * shrunk.T.to(tl.float32)
            else:
                b, shrunk = _pad_with_zeros(b, WIDTH), _pad_with_zeros(shrunk, WIDTH)
                added = tl.dot(b, shrunk.T, input_precision="ieee")
            acc += tl.where(is_its, added, 0.0)  # An adapter's NaN reaches only its own tokens.
        slot = next_slot(slots, slot)
    return acc
