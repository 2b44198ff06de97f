"""A step's plan for the gated delta net, made on the device and read by all of its layers.

It lists the short requests, which take the recurrent kernels, the prompts, and the prompts' chunks.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.checks import INDEX_DTYPES, check_tensor
from vllm_plugin.ops.linear_attention.layer import DeltaNetShape
from vllm_plugin.ops.pdl import pdl_wait_and_trigger, spacer_kernel
from vllm_plugin.ops.runtime import replaceable, runtime_for
from vllm_plugin.ops.shapes import ceil_div

# The indices of `counts`
SHORT, PROMPTS, CHUNKS, TOKENS = (tl.constexpr(index) for index in range(4))
# A request's record. Block 0 stands for none. After these fields come the blocks to write.
_START, _COUNT, _STATE, _HISTORY, _SKIPPED, _HAS_DRAFTS, TARGETS = map(tl.constexpr, range(7))


@triton.jit
def read_record(record_ptr):
    """Return a request's first token, its number of tokens, and whether some are drafts."""
    start, count = tl.load(record_ptr + _START), tl.load(record_ptr + _COUNT)
    return start.to(tl.int64), count, tl.load(record_ptr + _HAS_DRAFTS) != 0


@triton.jit
def read_sources(record_ptr):
    """Return the block of a request's state, that of its history, and the rows to skip there."""
    state, history = tl.load(record_ptr + _STATE), tl.load(record_ptr + _HISTORY)
    return state.to(tl.int64), history.to(tl.int64), tl.load(record_ptr + _SKIPPED)


@triton.jit(do_not_specialize=["num_requests", "table_stride", "block_size"])
def _plan_states_kernel(
    starts_ptr, seq_lens_ptr, table_ptr, accepted_ptr, has_drafts_ptr,
    counts_ptr, short_ptr, prompts_ptr, chunks_ptr, num_requests, table_stride, block_size,
    DRAFTS: tl.constexpr, CHUNK: tl.constexpr, BLOCK_M: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait_and_trigger(USE_PDL)

    num_short, num_prompts, num_chunks = 0, 0, 0
    for first in range(0, num_requests, BLOCK_M):
        row = first + tl.arange(0, BLOCK_M)
        start = tl.load(starts_ptr + row, row < num_requests, other=0).to(tl.int32)
        count = tl.load(starts_ptr + row + 1, row < num_requests, other=0).to(tl.int32) - start
        length = tl.load(seq_lens_ptr + row, count > 0, other=0).to(tl.int32)
        is_prompt = (count > 1 + DRAFTS) & (CHUNK > 0)
        is_short = (count > 0) & (is_prompt == 0)

        row_ptr, has_state = table_ptr + row.to(tl.int64) * table_stride, length > count
        column = tl.maximum(length - 1, 0) // block_size
        source, skipped, has_drafts = (
            tl.maximum(length - count - 1, 0) // block_size,
            0 * row,
            0 * row,
        )
        if accepted_ptr is not None:
            source = column
            skipped = tl.load(accepted_ptr + row, has_state, other=1).to(tl.int32) - 1
            skipped = tl.minimum(tl.maximum(skipped, 0), DRAFTS)
            has_drafts = tl.load(has_drafts_ptr + row, count > 0, other=0).to(tl.int32)
            has_drafts = tl.where(count <= 1 + DRAFTS, has_drafts, 0)

        short = num_short + tl.cumsum(is_short.to(tl.int32), 0) - 1
        prompt = num_prompts + tl.cumsum(is_prompt.to(tl.int32), 0) - 1
        RECORD: tl.constexpr = TARGETS + 1 + DRAFTS
        record_ptr = tl.where(is_prompt, prompts_ptr + prompt * RECORD, short_ptr + short * RECORD)
        tl.store(record_ptr + _START, start, count > 0)
        tl.store(record_ptr + _COUNT, count, count > 0)
        tl.store(record_ptr + _STATE, tl.load(row_ptr + source + skipped, has_state, 0), count > 0)
        tl.store(record_ptr + _HISTORY, tl.load(row_ptr + source, has_state, 0), count > 0)
        tl.store(record_ptr + _SKIPPED, skipped, count > 0)
        tl.store(record_ptr + _HAS_DRAFTS, has_drafts, count > 0)
        for index in tl.static_range(1 + DRAFTS):
            is_written = (length > 0) & ((index == 0) | (has_drafts != 0))
            target = tl.load(row_ptr + column + index, is_written, other=0)
            tl.store(record_ptr + TARGETS + index, target, count > 0)

        if CHUNK > 0:
            chunks = tl.where(is_prompt, tl.cdiv(count, CHUNK), 0)
            chunk_ptr = chunks_ptr + 2 * (num_chunks + tl.cumsum(chunks, 0) - chunks)
            for chunk in range(tl.max(chunks)):  # Each is (its prompt, its first token in that).
                tl.store(chunk_ptr + 2 * chunk, prompt, chunk < chunks)
                tl.store(chunk_ptr + 2 * chunk + 1, chunk * CHUNK, chunk < chunks)
            num_chunks += tl.sum(chunks)
        num_short += tl.sum(is_short.to(tl.int32))
        num_prompts += tl.sum(is_prompt.to(tl.int32))
    tl.store(counts_ptr + SHORT, num_short)
    tl.store(counts_ptr + PROMPTS, num_prompts)
    tl.store(counts_ptr + CHUNKS, num_chunks)
    tl.store(counts_ptr + TOKENS, tl.load(starts_ptr + num_requests))


class DeltaNetWorkspace:
    """The buffers of a plan, at addresses that a CUDA graph can keep. A new plan replaces the last.

    `drafts` is the most draft tokens that a request brings in a step.
    """

    def __init__(
        self,
        shape: DeltaNetShape,
        dtype: torch.dtype,
        device: torch.device | str,
        *,
        max_tokens: int,
        max_requests: int,
        drafts: int = 0,
    ) -> None:
        self.shape, self.dtype, self.drafts = shape, dtype, drafts
        self.max_tokens, self.max_requests = max_tokens, max_requests
        self.counts = torch.zeros(4, dtype=torch.int32, device=device)
        runtime, zeros = runtime_for("device", self.counts), self.counts.new_zeros
        self.tile = runtime.tiles.delta_net(shape, dtype, runtime.limits)
        record = TARGETS.value + 1 + drafts
        self.short, self.prompts = zeros((max_requests, record)), zeros((max_requests, record))
        self.chunks = zeros((self.most_chunks(max_tokens, max_requests), 2))

    def most_chunks(self, tokens: int, requests: int) -> int:
        return ceil_div(tokens, self.tile.chunk or tokens) + requests

    def clear(self) -> None:
        """Make the plan that of a step whose every token is padding."""
        self.counts.zero_()


@dataclass(frozen=True)
class DeltaNetPlan:
    """A workspace that holds a plan, and the host's bounds, which decide the launches."""

    workspace: DeltaNetWorkspace
    requests: int
    max_query_len: int

    @property
    def may_have_prompts(self) -> bool:
        return self.workspace.tile.chunk > 0 and self.max_query_len > 1 + self.workspace.drafts


@replaceable
def plan_delta_net(
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    block_table: torch.Tensor,
    workspace: DeltaNetWorkspace,
    *,
    max_query_len: int,
    block_size: int | None = None,
    accepted: torch.Tensor | None = None,
    has_drafts: torch.Tensor | None = None,
) -> DeltaNetPlan:
    """Find the blocks from which each request reads its state, and to which it writes it.

    The state after n tokens is in column (n - 1) // `block_size` of its row, or without a
    `block_size` in the first. Block 0 is never read or written.

    With drafts, the state must already be in the column of the step's last token. A request that
    `has_drafts` keeps its state after the step's token i in the i-th column from there. `accepted`
    says how many of the previous step's tokens stand, and so which of those states is read.
    """
    device = workspace.counts.device
    check_tensor("seq_lens", seq_lens, (None,), INDEX_DTYPES, device)
    requests = len(seq_lens)
    check_tensor("query_start_loc", query_start_loc, (requests + 1,), INDEX_DTYPES, device)
    check_tensor("block_table", block_table, (requests, None), (torch.int32,), device)
    if requests > workspace.max_requests:
        raise ValueError(f"workspace holds {workspace.max_requests} requests, not {requests}")
    if (accepted is None, has_drafts is None) != 2 * (not workspace.drafts,):
        raise ValueError("accepted and has_drafts must be given if workspace has drafts, else not")
    if accepted is not None and has_drafts is not None:
        check_tensor("accepted", accepted, (requests,), INDEX_DTYPES, device)
        check_tensor("has_drafts", has_drafts, (requests,), (torch.bool,), device)
    runtime = runtime_for("seq_lens", seq_lens)
    _plan_states_kernel[(1,)](
        query_start_loc, seq_lens, block_table, accepted, has_drafts,
        workspace.counts, workspace.short, workspace.prompts, workspace.chunks,
        requests, block_table.stride(0), block_size or 1 << 30,
        DRAFTS=workspace.drafts, CHUNK=workspace.tile.chunk, BLOCK_M=128,
        **runtime.launch_options,
    )  # fmt: skip
    if runtime.limits.dependent_launch:
        spacer_kernel[(1,)]()  # The recurrent kernels read the plan before their PDL wait.
    return DeltaNetPlan(workspace, requests, max_query_len)
