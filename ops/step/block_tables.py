"""Block tables that the host writes in pinned memory, and that the device reads from there.

All KV-cache groups stand side by side in one row. The device keeps a mirror of what it has read, so
each block id crosses the bus once, when a step first needs it.

Appending is safe while steps run, since none reads past its own length. Reusing a request index is
not, so each index has several pinned rows. Its generation, the count of requests that it has held,
selects the row.

A device that cannot see host memory has a copy of those rows, which gets each step's new ids.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from vllm_plugin.ops.pdl import pdl_wait_and_trigger
from vllm_plugin.ops.runtime import replaceable, runtime_for
from vllm_plugin.ops.shapes import ceil_div


class BlockTableState(NamedTuple):
    """The contiguous tensors of `PinnedBlockTables` on the device. Block ids are int32."""

    groups: torch.Tensor  # [KV-cache groups, 2]: each one's first column, and its block size
    rows: torch.Tensor  # [requests, copies, width], which the host writes
    generations: torch.Tensor  # [requests]; a request's row is its generation modulo the copies
    mirror: torch.Tensor  # [requests, width], a cache of `rows` that only the op reads and writes
    mirror_state: torch.Tensor  # [requests, groups, 2]: the generation and the blocks mirrored
    batch: torch.Tensor  # [requests, width], by row of the batch
    slot_mappings: torch.Tensor  # int64 [groups, tokens], whose rows may lie further apart


@triton.jit(do_not_specialize=["num_requests", "num_tokens"])
def _gather_tables_kernel(
    req_idx_ptr, query_start_ptr, seq_lens_ptr, num_requests, num_tokens,
    groups_ptr, pinned_ptr, generations_ptr, mirror_ptr, state_ptr, batch_ptr,
    slot_mapping_ptr, slot_mapping_stride,
    WIDTH: tl.constexpr, COPIES: tl.constexpr, BLOCK_N: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Gather the batch's block tables, and compute each token's KV-cache slot.

    The grid is (batch row, KV-cache group). One extra row covers the padding tokens.
    """
    row, group = tl.program_id(0), tl.program_id(1)
    column, is_request = tl.arange(0, BLOCK_N), row < num_requests
    pdl_wait_and_trigger(USE_PDL)

    first_column, block_size = tl.load(groups_ptr + 2 * group), tl.load(groups_ptr + 2 * group + 1)
    req_idx = tl.load(req_idx_ptr + row, is_request, other=-1).to(tl.int64)
    start = tl.load(query_start_ptr + row)
    end = tl.load(query_start_ptr + row + 1, is_request, other=num_tokens)
    seq_len = tl.load(seq_lens_ptr + row, is_request, other=0)
    batch_ptr += row.to(tl.int64) * WIDTH + first_column
    if req_idx >= 0:
        generation, needed = tl.load(generations_ptr + req_idx), tl.cdiv(seq_len, block_size)
        state_ptr += (req_idx * tl.num_programs(1) + group) * 2  # (generation, blocks mirrored)
        have = tl.where(tl.load(state_ptr) == generation, tl.load(state_ptr + 1), 0).to(tl.int32)
        pinned_ptr += (req_idx * COPIES + generation % COPIES) * WIDTH + first_column
        mirror_ptr += req_idx * WIDTH + first_column
        for base in range(0, needed, BLOCK_N):
            i = base + column
            is_old, is_new = (i < have) & (i < needed), (i >= have) & (i < needed)
            new = tl.load(pinned_ptr + i, is_new, other=0, volatile=True)
            tl.store(mirror_ptr + i, new, is_new)
            tl.store(batch_ptr + i, new + tl.load(mirror_ptr + i, is_old, other=0), i < needed)
        tl.debug_barrier()
        tl.store(state_ptr, generation)
        tl.store(state_ptr + 1, tl.maximum(have, needed))

    for base in range(start, end, BLOCK_N):
        token = base + column
        position = seq_len - end + token
        block = tl.load(batch_ptr + position // block_size, (token < end) & (req_idx >= 0), other=0)
        slot = block.to(tl.int64) * block_size + position % block_size
        slot = tl.where(req_idx >= 0, slot, -1)
        tl.store(slot_mapping_ptr + group * slot_mapping_stride + token, slot, token < end)


@replaceable
def gather_block_tables(
    state: BlockTableState,
    req_indices: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    num_tokens: int,
) -> None:
    """Fill `state.batch` up to each request's length, and `state.slot_mappings` to `num_tokens`.

    Padding tokens, and those of a row whose request index is -1, get the KV-cache slot -1.
    """
    requests, (_, copies, width) = req_indices.shape[0], state.rows.shape
    _gather_tables_kernel[(requests + 1, state.groups.shape[0])](
        req_indices, query_start_loc, seq_lens, requests, num_tokens,
        *state, state.slot_mappings.stride(0), WIDTH=width, COPIES=copies, BLOCK_N=1024,
        **runtime_for("state", state.batch).launch_options,
    )  # fmt: skip


def _snapshot(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy an array to host memory that nothing changes while the device reads it."""
    # torch keeps a pinned block from reuse until the copy from it has run.
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor.clone()


class PinnedBlockTables:
    """Every request's block tables, in pinned host memory with a mirror on the device.

    `pin` makes a zeroed int32 tensor on the host, and returns it with the device's view of it.
    With `staged` it returns a separate tensor on the device, which `publish_generations` updates.
    A request index may be reassigned once a step, with at most `steps_in_flight` steps unfinished.
    """

    def __init__(
        self,
        block_sizes: Sequence[int],
        widths: Sequence[int],
        *,
        max_requests: int,
        max_tokens: int,
        steps_in_flight: int,
        pin: Callable[[tuple[int, ...]], tuple[np.ndarray, torch.Tensor]],
        staged: bool = False,
    ) -> None:
        *self._starts, width = itertools.accumulate(widths, initial=0)
        self._widths, self._copies = list(widths), steps_in_flight + 1
        self._block_sizes = list(block_sizes)
        self._host_rows, rows = pin((max_requests, self._copies, width))
        self._lengths = [[0] * len(widths) for _ in range(max_requests)]
        self._host_generations = np.zeros(max_requests, np.int64)  # by request index
        self._generations_changed = False
        self._unsent: list[int] | None = [] if staged else None  # flat indices into the rows

        zeros = rows.new_zeros
        padded = zeros((len(widths), ceil_div(max_tokens, 16) * 16), dtype=torch.int64)
        self._state = BlockTableState(
            groups=rows.new_tensor(list(zip(self._starts, block_sizes, strict=True))),
            rows=rows,
            generations=zeros(max_requests, dtype=torch.int64),
            mirror=zeros((max_requests, width)),
            mirror_state=zeros((max_requests, len(widths), 2), dtype=torch.int64),
            batch=zeros((max_requests, width)),
            slot_mappings=padded[:, :max_tokens],
        )
        # What `gather` fills, at addresses that never change.
        self.batch_tables = self._state.batch.split_with_sizes(self._widths, dim=1)
        self.slot_mappings = self._state.slot_mappings

    def assign(self, req_idx: int) -> None:
        """Empty the tables at a request index, for a new request."""
        self._host_generations[req_idx] += 1
        self._lengths[req_idx] = [0] * len(self._widths)
        self._generations_changed = True

    def append(self, req_idx: int, block_ids: Sequence[Sequence[int]]) -> None:
        """Append blocks to a request's tables. `block_ids` has one list for each KV-cache group."""
        copy = self._host_generations[req_idx] % self._copies
        row, lengths = self._host_rows[req_idx, copy], self._lengths[req_idx]
        for group, ids in enumerate(block_ids):
            start = self._starts[group] + lengths[group]
            lengths[group] += len(ids)
            if lengths[group] > self._widths[group]:
                raise ValueError(
                    f"block_ids makes group {group} {lengths[group]} blocks long, "
                    f"and its table holds {self._widths[group]}"
                )
            row[start : start + len(ids)] = ids
            if self._unsent is not None:
                first = (req_idx * self._copies + copy) * len(row) + start
                self._unsent += range(first, first + len(ids))

    def estimate_shared_keys(self, req_indices: np.ndarray, group: int) -> int:
        """Estimate, on the host, how many of these requests' keys repeat in shared prefixes."""
        block_size, first = self._block_sizes[group], self._starts[group]
        lengths = np.array([self._lengths[req_idx][group] for req_idx in req_indices.tolist()])
        copies, estimate, blocks = (
            self._host_generations[req_indices] % self._copies,
            0,
            ceil_div(64, block_size),
        )
        while (long_enough := lengths > blocks).any():
            ids = self._host_rows[req_indices[long_enough], copies[long_enough], first + blocks - 1]
            if not (repeats := len(ids) - len(np.unique(ids))):
                break
            estimate, blocks = max(estimate, repeats * blocks * block_size), 2 * blocks
        return estimate

    def publish_generations(self) -> None:
        """Make each `assign` visible to steps launched after this call, and to no earlier step.

        Staged tables also send what was appended, so this must precede every step.
        """
        state, device = self._state, self._state.rows.device
        if self._unsent:
            places = np.array(self._unsent, np.int64)
            both = _snapshot(np.stack([places, self._host_rows.reshape(-1)[places]]), device)
            where, ids = both.to(device, non_blocking=True)
            state.rows.view(-1).index_copy_(0, where, ids.int())
            self._unsent.clear()
        if self._generations_changed:
            self._generations_changed = False
            state.generations.copy_(_snapshot(self._host_generations, device), non_blocking=True)

    def gather(
        self,
        req_indices: torch.Tensor,
        query_start_loc: torch.Tensor,
        seq_lens: torch.Tensor,
        num_tokens: int,
    ) -> None:
        """Fill `batch_tables` and `slot_mappings` for a batch, by `gather_block_tables`."""
        gather_block_tables(self._state, req_indices, query_start_loc, seq_lens, num_tokens)
