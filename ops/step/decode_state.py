"""Input preparation and bookkeeping, on the device, for a decode step that is one CUDA graph.

Each row of the batch has a request index into the state, or -1 for padding.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.pdl import pdl_wait_and_trigger
from vllm_plugin.ops.runtime import runtime_for
from vllm_plugin.ops.shapes import ceil_div

_BLOCK_M = 256


class DecodeState(NamedTuple):
    """The per-request state that a decode step reads and updates, and its results buffer."""

    last_tokens: torch.Tensor  # [requests]
    num_computed: torch.Tensor  # [requests], tokens in the KV cache
    lengths: torch.Tensor  # [requests], valid entries of `token_ids`
    token_ids: torch.Tensor  # [requests, max_len]
    result_row: torch.Tensor  # [1], the row of `results` that the newest step writes
    results: torch.Tensor  # [result rows, batch], a circular buffer that the host can read


@triton.jit(do_not_specialize=["num_rows", "num_result_rows"])
def _begin_decode_kernel(
    req_idx_ptr, last_tokens_ptr, num_computed_ptr, result_row_ptr,
    tokens_ptr, positions_ptr, seq_lens_ptr, num_rows, num_result_rows,
    BLOCK_M: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    pdl_wait_and_trigger(USE_PDL)

    req_idx = tl.load(req_idx_ptr + row, row < num_rows, other=-1)
    position = tl.load(num_computed_ptr + req_idx, req_idx >= 0, other=0)
    tl.store(
        tokens_ptr + row, tl.load(last_tokens_ptr + req_idx, req_idx >= 0, other=0), row < num_rows
    )
    tl.store(positions_ptr + row, position, row < num_rows)
    tl.store(seq_lens_ptr + row, tl.where(req_idx >= 0, position + 1, 0), row < num_rows)
    if tl.program_id(0) == 0:
        result_row = tl.load(result_row_ptr)
        tl.debug_barrier()
        tl.store(result_row_ptr, (result_row + 1) % num_result_rows)


@triton.jit(do_not_specialize=["num_rows", "max_len", "results_stride"])
def _end_decode_kernel(
    req_idx_ptr, sampled_ptr, last_tokens_ptr, num_computed_ptr, lengths_ptr, token_ids_ptr,
    result_row_ptr, results_ptr, num_rows, max_len, results_stride,
    BLOCK_M: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    pdl_wait_and_trigger(USE_PDL)

    req_idx = tl.load(req_idx_ptr + row, row < num_rows, other=-1).to(tl.int64)
    mask = req_idx >= 0
    token = tl.load(sampled_ptr + row, mask)
    pos, length = tl.load(num_computed_ptr + req_idx, mask), tl.load(lengths_ptr + req_idx, mask)
    tl.store(results_ptr + tl.load(result_row_ptr) * results_stride + row, token, mask)
    tl.store(last_tokens_ptr + req_idx, token, mask)
    tl.store(token_ids_ptr + req_idx * max_len + length, token, mask & (length < max_len))
    tl.store(num_computed_ptr + req_idx, pos + 1, mask)
    tl.store(lengths_ptr + req_idx, length + 1, mask)


def begin_decode(
    state: DecodeState,
    req_indices: torch.Tensor,
    tokens: torch.Tensor,
    positions: torch.Tensor,
    seq_lens: torch.Tensor,
) -> None:
    """Fill `tokens`, `positions` and `seq_lens`, and advance `result_row`. Padding has length 0."""
    rows = req_indices.shape[0]
    _begin_decode_kernel[(ceil_div(rows, _BLOCK_M),)](
        req_indices, state.last_tokens, state.num_computed, state.result_row,
        tokens, positions, seq_lens, rows, state.results.shape[0],
        BLOCK_M=_BLOCK_M, **runtime_for("req_indices", req_indices).launch_options,
    )  # fmt: skip


def end_decode(state: DecodeState, req_indices: torch.Tensor, sampled: torch.Tensor) -> None:
    """Append each row's sampled token to its request, and write it to this step's results."""
    rows = req_indices.shape[0]
    _end_decode_kernel[(ceil_div(rows, _BLOCK_M),)](
        req_indices, sampled, *state, rows, state.token_ids.shape[1], state.results.stride(0),
        BLOCK_M=_BLOCK_M, **runtime_for("req_indices", req_indices).launch_options,
    )  # fmt: skip
