"""The bookkeeping between two passes of a drafter that proposes one token at a time."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.pdl import pdl_wait_and_trigger
from vllm_plugin.ops.runtime import replaceable, runtime_for
from vllm_plugin.ops.shapes import ceil_div
from vllm_plugin.ops.step.decode_state import DecodeState

_BLOCK_M = 128


class DraftInputs(NamedTuple):
    """What the drafter's next pass takes, by row. Padding has length 0 and the slot -1."""

    tokens: torch.Tensor
    positions: torch.Tensor
    seq_lens: torch.Tensor  # int32; the others are int64
    slots: torch.Tensor


@triton.jit(do_not_specialize=["num_rows", "index", "table_width", "table_stride"])
def _append_draft_kernel(
    req_idx_ptr, sampled_ptr, offsets_ptr, drafts_ptr, num_computed_ptr, table_ptr,
    tokens_ptr, positions_ptr, seq_lens_ptr, slots_ptr, num_rows, index, table_width, table_stride,
    DRAFTS: tl.constexpr, BLOCK_SIZE: tl.constexpr, BLOCK_M: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_row = row < num_rows
    pdl_wait_and_trigger(USE_PDL)

    req_idx = tl.load(req_idx_ptr + row, is_row, other=-1).to(tl.int64)
    token = tl.load(sampled_ptr + row, is_row, other=0)
    is_request = req_idx >= 0
    position = tl.load(num_computed_ptr + req_idx, is_request, other=-index) + index
    if offsets_ptr is not None:
        token += tl.load(offsets_ptr + token, is_row, other=0)
    column = position // BLOCK_SIZE
    has_slot = is_request & (column < table_width)
    block = tl.load(table_ptr + row * table_stride + column, has_slot, other=0).to(tl.int64)
    slot = tl.where(has_slot, block * BLOCK_SIZE + position % BLOCK_SIZE, -1)
    tl.store(drafts_ptr + req_idx * DRAFTS + index, token, is_request)
    tl.store(tokens_ptr + row, token, is_row)
    tl.store(positions_ptr + row, position, is_row)
    tl.store(seq_lens_ptr + row, tl.where(is_request, position + 1, 0), is_row)
    tl.store(slots_ptr + row, slot, is_row)


@replaceable
def append_draft(
    state: DecodeState,
    req_indices: torch.Tensor,
    sampled: torch.Tensor,
    index: int,
    block_table: torch.Tensor,
    block_size: int,
    offsets: torch.Tensor | None = None,
) -> DraftInputs:
    """Make each row's token its request's draft number `index`, and the drafter's next input.

    That input comes `index` places after the request's computed tokens. `block_table` is by row.
    A drafter with a vocabulary of its own gives `offsets`, from each of its ids to the model's.
    """
    if not 0 <= index < state.width - 1:
        raise ValueError(f"index is {index}, and the state has {state.width - 1} drafts a request")
    rows, dtypes = len(sampled), (torch.int64, torch.int64, torch.int32, torch.int64)
    inputs = DraftInputs(*(sampled.new_empty(rows, dtype=dtype) for dtype in dtypes))
    _append_draft_kernel[(ceil_div(rows, _BLOCK_M),)](
        req_indices, sampled, offsets, state.drafts, state.num_computed, block_table, *inputs,
        rows, index, block_table.shape[1], block_table.stride(0),
        DRAFTS=state.width - 1, BLOCK_SIZE=block_size, BLOCK_M=_BLOCK_M,
        **runtime_for("sampled", sampled).launch_options,
    )  # fmt: skip
    return inputs
