"""The two ends of a decode step that runs without the host: its inputs, and its bookkeeping.

A row's slot is its request's place in the state, or -1 for padding.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.pdl import follow_previous_kernel
from vllm_plugin.ops.runtime import runtime_for
from vllm_plugin.ops.shapes import ceil_div

_ROWS = 256


class DecodeState(NamedTuple):
    last_tokens: torch.Tensor  # [slots]
    computed: torch.Tensor  # [slots], tokens whose keys are cached
    lengths: torch.Tensor  # [slots], tokens in the history
    history: torch.Tensor  # [slots, longest]
    turn: torch.Tensor  # [1], the row of `results` that the newest step writes
    results: torch.Tensor  # [turns, rows], which the host can read


@triton.jit(do_not_specialize=["num_rows", "num_turns"])
def _begin_decode_kernel(
    slots_ptr, last_tokens_ptr, computed_ptr, turn_ptr, tokens_ptr, positions_ptr, seq_lens_ptr,
    num_rows, num_turns, ROWS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    follow_previous_kernel(DEPENDENT)

    slot = tl.load(slots_ptr + row, row < num_rows, other=-1)
    position = tl.load(computed_ptr + slot, slot >= 0, other=0)
    tl.store(tokens_ptr + row, tl.load(last_tokens_ptr + slot, slot >= 0, other=0), row < num_rows)
    tl.store(positions_ptr + row, position, row < num_rows)
    tl.store(seq_lens_ptr + row, tl.where(slot >= 0, position + 1, 0), row < num_rows)
    if tl.program_id(0) == 0:
        turn = tl.load(turn_ptr)
        tl.debug_barrier()
        tl.store(turn_ptr, (turn + 1) % num_turns)


@triton.jit(do_not_specialize=["num_rows", "longest", "results_stride"])
def _end_decode_kernel(
    slots_ptr, sampled_ptr, last_tokens_ptr, computed_ptr, lengths_ptr, history_ptr, turn_ptr,
    results_ptr, num_rows, longest, results_stride, ROWS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    follow_previous_kernel(DEPENDENT)

    slot = tl.load(slots_ptr + row, row < num_rows, other=-1).to(tl.int64)
    real = slot >= 0
    token = tl.load(sampled_ptr + row, real)
    computed, length = tl.load(computed_ptr + slot, real), tl.load(lengths_ptr + slot, real)
    tl.store(results_ptr + tl.load(turn_ptr) * results_stride + row, token, real)
    tl.store(last_tokens_ptr + slot, token, real)
    tl.store(history_ptr + slot * longest + length, token, real & (length < longest))
    tl.store(computed_ptr + slot, computed + 1, real)
    tl.store(lengths_ptr + slot, length + 1, real)


def begin_decode(
    state: DecodeState,
    slots: torch.Tensor,
    tokens: torch.Tensor,
    positions: torch.Tensor,
    seq_lens: torch.Tensor,
) -> None:
    """Fill the last three, and move on to the next turn. Padding has length 0."""
    rows = slots.shape[0]
    _begin_decode_kernel[(ceil_div(rows, _ROWS),)](
        slots, state.last_tokens, state.computed, state.turn, tokens, positions, seq_lens,
        rows, state.results.shape[0], ROWS=_ROWS, **runtime_for("slots", slots).launch_options,
    )  # fmt: skip


def end_decode(state: DecodeState, slots: torch.Tensor, sampled: torch.Tensor) -> None:
    """Append each row's token to its request, and to this turn's results."""
    rows = slots.shape[0]
    _end_decode_kernel[(ceil_div(rows, _ROWS),)](
        slots, sampled, *state, rows, state.history.shape[1], state.results.stride(0),
        ROWS=_ROWS, **runtime_for("slots", slots).launch_options,
    )  # fmt: skip
