"""Block tables that the host writes in pinned memory, and that the device reads from there.

All KV-cache groups stand side by side in one row. The device keeps a mirror of what it has read, so
each block id crosses the bus once, when a step first needs it.

Appending is safe while steps run, since none reads past its own length. Giving a slot to a new
request is not, so each slot has several pinned rows, and takes the next with each new owner.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from vllm_plugin.ops.pdl import follow_previous_kernel
from vllm_plugin.ops.runtime import runtime_for
from vllm_plugin.ops.shapes import ceil_div


@triton.jit(do_not_specialize=["num_requests", "num_tokens"])
def _gather_tables_kernel(
    slots_ptr, query_start_ptr, seq_lens_ptr, num_requests, num_tokens,
    groups_ptr, pinned_ptr, owners_ptr, mirror_ptr, mirrored_ptr, batch_ptr, cache_slots_ptr,
    cache_slots_stride, WIDTH: tl.constexpr, COPIES: tl.constexpr, COLUMNS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):  # fmt: skip
    """The grid is (request, group). One more request stands for the tokens that are padding."""
    request, group = tl.program_id(0), tl.program_id(1)
    column, real = tl.arange(0, COLUMNS), request < num_requests
    follow_previous_kernel(DEPENDENT)

    first_column, block_size = tl.load(groups_ptr + 2 * group), tl.load(groups_ptr + 2 * group + 1)
    slot = tl.load(slots_ptr + request, real, other=-1).to(tl.int64)
    start = tl.load(query_start_ptr + request)
    end = tl.load(query_start_ptr + request + 1, real, other=num_tokens)
    seq_len = tl.load(seq_lens_ptr + request, real, other=0)
    batch_ptr += request.to(tl.int64) * WIDTH + first_column
    if slot >= 0:
        owner, needed = tl.load(owners_ptr + slot), tl.cdiv(seq_len, block_size)
        mirrored_ptr += (slot * tl.num_programs(1) + group) * 2  # (its owner, its blocks)
        known = tl.where(tl.load(mirrored_ptr) == owner, tl.load(mirrored_ptr + 1), 0).to(tl.int32)
        pinned_ptr += (slot * COPIES + owner % COPIES) * WIDTH + first_column
        mirror_ptr += slot * WIDTH + first_column
        for base in range(0, needed, COLUMNS):
            at = base + column
            is_old, is_new = (at < known) & (at < needed), (at >= known) & (at < needed)
            new = tl.load(pinned_ptr + at, is_new, other=0, volatile=True)
            tl.store(mirror_ptr + at, new, is_new)
            tl.store(batch_ptr + at, new + tl.load(mirror_ptr + at, is_old, other=0), at < needed)
        tl.debug_barrier()
        tl.store(mirrored_ptr, owner)
        tl.store(mirrored_ptr + 1, tl.maximum(known, needed))

    for base in range(start, end, COLUMNS):
        token = base + column
        position = seq_len - end + token
        block = tl.load(batch_ptr + position // block_size, (token < end) & (slot >= 0), other=0)
        cache_slot = block.to(tl.int64) * block_size + position % block_size
        cache_slot = tl.where(slot >= 0, cache_slot, -1)
        tl.store(cache_slots_ptr + group * cache_slots_stride + token, cache_slot, token < end)


class PinnedBlockTables:
    """`pin` makes a zeroed int32 tensor on the host, and returns it with the device's view of it.

    A slot may change its owner once a step, with at most `steps_in_flight` unfinished.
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
    ) -> None:
        *self._starts, width = itertools.accumulate(widths, initial=0)
        self._widths, self._copies = list(widths), steps_in_flight + 1
        self._block_sizes = list(block_sizes)
        self._host_rows, self._pinned = pin((max_requests, self._copies, width))
        self._runtime = runtime_for("pin", self._pinned)
        self._lengths = [[0] * len(widths) for _ in range(max_requests)]
        self._host_owners = np.zeros(max_requests, np.int64)  # how many each slot has had
        self._owners_changed = False

        zeros = self._pinned.new_zeros
        self._groups = self._pinned.new_tensor(list(zip(self._starts, block_sizes, strict=True)))
        self._owners = zeros(max_requests, dtype=torch.int64)
        self._mirrored = zeros((max_requests, len(widths), 2), dtype=torch.int64)
        self._mirror, self._batch = zeros((max_requests, width)), zeros((max_requests, width))
        # What `gather` fills, at addresses that never change.
        self.batch_tables = self._batch.split_with_sizes(self._widths, dim=1)
        padded = zeros((len(widths), ceil_div(max_tokens, 16) * 16), dtype=torch.int64)
        self.slot_mappings = padded[:, :max_tokens]

    def assign(self, slot: int) -> None:
        """Empty a slot for a new request."""
        self._host_owners[slot] += 1
        self._lengths[slot] = [0] * len(self._widths)
        self._owners_changed = True

    def append(self, slot: int, block_ids: Sequence[Sequence[int]]) -> None:
        """`block_ids` has one list for each group."""
        row = self._host_rows[slot, self._host_owners[slot] % self._copies]
        lengths = self._lengths[slot]
        for group, ids in enumerate(block_ids):
            start = self._starts[group] + lengths[group]
            lengths[group] += len(ids)
            if lengths[group] > self._widths[group]:
                raise ValueError(
                    f"block_ids makes group {group} {lengths[group]} blocks long, "
                    f"and its table holds {self._widths[group]}"
                )
            row[start : start + len(ids)] = ids

    def repeated_keys(self, slots: np.ndarray, group: int) -> int:
        """The host's estimate of the keys that these requests hold more than once."""
        block_size, first = self._block_sizes[group], self._starts[group]
        lengths = np.array([self._lengths[slot][group] for slot in slots.tolist()])
        copies, most, blocks = self._host_owners[slots] % self._copies, 0, ceil_div(64, block_size)
        while (held := lengths > blocks).any():
            ids = self._host_rows[slots[held], copies[held], first + blocks - 1]
            if not (repeats := len(ids) - len(np.unique(ids))):
                break
            most, blocks = max(most, repeats * blocks * block_size), 2 * blocks
        return most

    def announce_owners(self) -> None:
        """Tell the steps that are launched from now on, and no earlier one, of each `assign`."""
        if self._owners_changed:
            self._owners_changed = False
            owners = torch.from_numpy(self._host_owners)
            # torch keeps a pinned block from reuse until the copy from it has run.
            self._owners.copy_(owners.pin_memory() if self._owners.is_cuda else owners, True)

    def gather(
        self,
        slots: torch.Tensor,
        query_start_loc: torch.Tensor,
        seq_lens: torch.Tensor,
        num_tokens: int,
    ) -> None:
        """Fill `batch_tables` up to each request's length, and `slot_mappings` up to `num_tokens`.

        Tokens of no request, or of one whose slot is -1, get the cache slot -1.
        """
        requests, width = slots.shape[0], self._batch.shape[1]
        _gather_tables_kernel[(requests + 1, len(self._widths))](
            slots, query_start_loc, seq_lens, requests, num_tokens,
            self._groups, self._pinned, self._owners, self._mirror, self._mirrored, self._batch,
            self.slot_mappings, self.slot_mappings.stride(0),
            WIDTH=width, COPIES=self._copies, COLUMNS=1024, **self._runtime.launch_options,
        )  # fmt: skip
