"""Input preparation and bookkeeping, on the device, for a decode step that a CUDA graph replays.

Each row of the batch has a request index into the state, or -1 for padding. A row has WIDTH tokens:
its last one, and then its drafts.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.pdl import pdl_wait_and_trigger
from vllm_plugin.ops.runtime import replaceable, runtime_for
from vllm_plugin.ops.shapes import ceil_div

_BLOCK_M = 256


class DecodeState(NamedTuple):
    """The per-request state that a decode step reads and updates, and its results buffer."""

    last_tokens: torch.Tensor  # [requests]
    num_computed: torch.Tensor  # [requests], tokens in the KV cache
    lengths: torch.Tensor  # [requests], valid entries of `token_ids`
    token_ids: torch.Tensor  # [requests, max_len]
    result_row: torch.Tensor  # [1], the row of `results` that the newest step writes
    results: torch.Tensor  # [result rows, batch * width], a circular buffer that the host can read
    drafts: torch.Tensor | None = None  # [requests, width - 1]

    @property
    def width(self) -> int:
        return 1 if self.drafts is None else 1 + self.drafts.shape[1]


@triton.jit(do_not_specialize=["num_rows", "num_result_rows"])
def _begin_decode_kernel(
    req_idx_ptr, last_tokens_ptr, drafts_ptr, num_computed_ptr, result_row_ptr,
    tokens_ptr, positions_ptr, seq_lens_ptr, num_rows, num_result_rows,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    pdl_wait_and_trigger(USE_PDL)

    req_idx = tl.load(req_idx_ptr + row, row < num_rows, other=-1)
    is_request = req_idx >= 0
    position = tl.load(num_computed_ptr + req_idx, is_request, other=0)
    for index in tl.static_range(WIDTH):
        if index == 0:
            token = tl.load(last_tokens_ptr + req_idx, is_request, other=0)
        else:
            token = tl.load(drafts_ptr + req_idx * (WIDTH - 1) + index - 1, is_request, other=-1)
        tl.store(tokens_ptr + row * WIDTH + index, token, row < num_rows)
        tl.store(positions_ptr + row * WIDTH + index, position + index, row < num_rows)
    length = position + WIDTH if WIDTH > 1 else tl.where(is_request, position + 1, 0)
    tl.store(seq_lens_ptr + row, length, row < num_rows)
    if tl.program_id(0) == 0:
        result_row = tl.load(result_row_ptr)
        tl.debug_barrier()
        tl.store(result_row_ptr, (result_row + 1) % num_result_rows)


@triton.jit(do_not_specialize=["num_rows", "max_len", "results_stride", "vocab_size"])
def _end_decode_kernel(
    req_idx_ptr, sampled_ptr, last_tokens_ptr, num_computed_ptr, lengths_ptr, token_ids_ptr,
    result_row_ptr, results_ptr, counts_ptr, num_rows, max_len, results_stride, vocab_size,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    pdl_wait_and_trigger(USE_PDL)

    req_idx = tl.load(req_idx_ptr + row, row < num_rows, other=-1).to(tl.int64)
    mask = req_idx >= 0
    pos, length = tl.load(num_computed_ptr + req_idx, mask), tl.load(lengths_ptr + req_idx, mask)
    results_ptr += tl.load(result_row_ptr) * results_stride
    last, num_new = tl.zeros([BLOCK_M], tl.int64), tl.zeros([BLOCK_M], tl.int32)
    for index in tl.static_range(WIDTH):
        token = tl.load(sampled_ptr + row * WIDTH + index, mask, other=-1)
        is_new = token >= 0
        tl.store(results_ptr + row * WIDTH + index, token, mask)
        fits = is_new & (length + index < max_len)
        tl.store(token_ids_ptr + req_idx * max_len + length + index, token, fits)
        if counts_ptr is not None:
            count_ptr = counts_ptr + req_idx * vocab_size + token
            tl.atomic_add(count_ptr, 1, is_new & (token < vocab_size), sem="relaxed")
        last, num_new = tl.where(is_new, token, last), num_new + is_new.to(tl.int32)
    tl.store(last_tokens_ptr + req_idx, last, mask)
    tl.store(num_computed_ptr + req_idx, pos + num_new, mask)
    tl.store(lengths_ptr + req_idx, length + num_new, mask)


@replaceable
def begin_decode(
    state: DecodeState,
    req_indices: torch.Tensor,
    tokens: torch.Tensor,
    positions: torch.Tensor,
    seq_lens: torch.Tensor,
) -> None:
    """Fill `tokens`, `positions` and `seq_lens`, and advance `result_row`.

    Padding has length 0. With drafts it is instead a request that starts at position 0, with drafts
    of -1, since a drafter takes every row for one.
    """
    rows = req_indices.shape[0]
    _begin_decode_kernel[(ceil_div(rows, _BLOCK_M),)](
        req_indices, state.last_tokens, state.drafts, state.num_computed, state.result_row,
        tokens, positions, seq_lens, rows, state.results.shape[0],
        WIDTH=state.width, BLOCK_M=_BLOCK_M, **runtime_for("tokens", tokens).launch_options,
    )  # fmt: skip


@replaceable
def end_decode(
    state: DecodeState,
    req_indices: torch.Tensor,
    sampled: torch.Tensor,
    counts: torch.Tensor | None = None,
) -> None:
    """Append each row's tokens up to its first -1 to its request, and write this step's results.

    The tokens are also counted in `counts`, which is [requests, vocabulary].
    """
    rows, vocab_size = req_indices.shape[0], 0 if counts is None else counts.shape[1]
    _end_decode_kernel[(ceil_div(rows, _BLOCK_M),)](
        req_indices, sampled, state.last_tokens, state.num_computed, state.lengths, state.token_ids,
        state.result_row, state.results, counts,
        rows, state.token_ids.shape[1], state.results.stride(0), vocab_size,
        WIDTH=state.width, BLOCK_M=_BLOCK_M, **runtime_for("sampled", sampled).launch_options,
    )  # fmt: skip
