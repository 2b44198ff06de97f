"""A step's block tables and bookkeeping on torch. They move integers, so these are exact."""

import torch

from vllm_plugin.ops.shapes import ceil_div
from vllm_plugin.ops.step.block_tables import BlockTableState
from vllm_plugin.ops.step.decode_state import DecodeState
from vllm_plugin.ops.step.drafting import DraftInputs


def gather_block_tables(
    state: BlockTableState,
    req_indices: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    num_tokens: int,
) -> None:
    starts, generations = query_start_loc.tolist(), state.generations.tolist()
    groups, lengths = state.groups.tolist(), seq_lens.tolist()
    state.slot_mappings[:, :num_tokens] = -1
    for row, req_idx in enumerate(req_indices.tolist()):
        if req_idx < 0:
            continue
        ids = state.rows[req_idx, generations[req_idx] % state.rows.shape[1]]
        start, end, length = starts[row], starts[row + 1], lengths[row]
        positions = torch.arange(length - (end - start), length, device=ids.device)
        for group, (first, block_size) in enumerate(groups):
            columns = slice(first, first + ceil_div(length, block_size))
            state.batch[row, columns] = ids[columns]
            blocks = ids[first + positions // block_size].long()
            state.slot_mappings[group, start:end] = blocks * block_size + positions % block_size


def _by_row(table: torch.Tensor, req_indices: torch.Tensor, padding: int) -> torch.Tensor:
    """Return each request's row of a 2D table, and `padding` for the index -1."""
    return table[req_indices.clamp(min=0)].masked_fill(req_indices[:, None] < 0, padding)


def gather_rows(table: torch.Tensor, req_indices: torch.Tensor, batch: torch.Tensor) -> None:
    batch.copy_(_by_row(table, req_indices, 0))


def scatter_rows(table: torch.Tensor, req_indices: torch.Tensor, batch: torch.Tensor) -> None:
    rows = (req_indices >= 0).nonzero()[:, 0]
    table[req_indices[rows]] = batch[rows].to(table.dtype)


def begin_decode(
    state: DecodeState,
    req_indices: torch.Tensor,
    tokens: torch.Tensor,
    positions: torch.Tensor,
    seq_lens: torch.Tensor,
) -> None:
    rows, width = len(req_indices), state.width
    by_row = tokens[: rows * width].view(rows, width)
    by_row[:, :1] = _by_row(state.last_tokens.view(-1, 1), req_indices, 0)
    if state.drafts is not None:
        by_row[:, 1:] = _by_row(state.drafts, req_indices, -1)
    first = _by_row(state.num_computed.view(-1, 1), req_indices, 0)
    positions[: rows * width] = (first + torch.arange(width, device=first.device)).flatten()
    seq_lens[:rows] = (first[:, 0] + width).masked_fill((req_indices < 0) & (width == 1), 0)
    state.result_row.copy_((state.result_row + 1) % len(state.results))


def end_decode(
    state: DecodeState,
    req_indices: torch.Tensor,
    sampled: torch.Tensor,
    counts: torch.Tensor | None = None,
) -> None:
    width, drawn, lengths = state.width, sampled.flatten().tolist(), state.lengths.tolist()
    results = state.results[int(state.result_row)]
    for row, req_idx in enumerate(req_indices.tolist()):
        if req_idx < 0:
            continue
        columns = slice(row * width, (row + 1) * width)
        results[columns] = results.new_tensor(drawn[columns])
        new = [token for token in drawn[columns] if token >= 0]
        room = state.token_ids[req_idx, lengths[req_idx] : lengths[req_idx] + len(new)]
        room.copy_(room.new_tensor(new[: len(room)]))
        state.last_tokens[req_idx] = new[-1] if new else 0
        state.num_computed[req_idx] += len(new)
        state.lengths[req_idx] += len(new)
        for token in new:
            if counts is not None and token < counts.shape[1]:
                counts[req_idx, token] += 1


def _bytes_at(address: int, size: int, device: torch.device) -> torch.Tensor:
    if not address:
        raise ValueError("a range of bytes starts at the address 0")
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def copy_ranges(
    sources: torch.Tensor,
    targets: torch.Tensor,
    sizes: torch.Tensor,
    device: torch.device,
) -> None:
    device = torch.empty(0, device=device.type).device  # the current one, as for a kernel
    for source, target, size in torch.stack([sources, targets, sizes], 1).tolist():
        if size:
            _bytes_at(target, size, device).copy_(_bytes_at(source, size, device))


def append_draft(
    state: DecodeState,
    req_indices: torch.Tensor,
    sampled: torch.Tensor,
    index: int,
    block_table: torch.Tensor,
    block_size: int,
    offsets: torch.Tensor | None = None,
) -> DraftInputs:
    if state.drafts is None or not 0 <= index < state.width - 1:
        raise ValueError(f"index is {index}, and the state has {state.width - 1} drafts a request")
    tokens = sampled.clone() if offsets is None else sampled + offsets[sampled]
    scatter_rows(state.drafts[:, index], req_indices, tokens)
    is_padding, width = req_indices < 0, block_table.shape[1]
    positions = _by_row(state.num_computed.view(-1, 1) + index, req_indices, 0)[:, 0].long()
    columns = positions // block_size
    blocks = block_table.gather(1, columns.clamp(max=width - 1)[:, None])[:, 0].long()
    slots = blocks * block_size + positions % block_size
    seq_lens = (positions + 1).masked_fill(is_padding, 0).int()
    has_no_slot = is_padding | (columns >= width)
    return DraftInputs(tokens, positions, seq_lens, slots.masked_fill(has_no_slot, -1))
