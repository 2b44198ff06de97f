"""Checks of the block tables and the bookkeeping of a decode step."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from vllm_plugin import ops
from vllm_plugin.conformance.bench import Bench
from vllm_plugin.conformance.check import Check
from vllm_plugin.ops.step.block_tables import BlockTableState
from vllm_plugin.ops.step.decode_state import DecodeState


def _ints(values: Sequence[Any]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _block_tables(bench: Bench) -> None:
    """Two steps, between which a request grows and another takes over an index.

    The ids are large enough for the slots to pass 32 bits. What the op keeps in the mirror, and
    leaves in a row beyond its request's blocks, is its own affair.
    """
    widths, block_sizes = (1500, 500), (16, 48)

    def run(groups: torch.Tensor, rows: torch.Tensor, steps: list[Any]) -> list[torch.Tensor]:
        zeros, found = rows.new_zeros, []
        state = BlockTableState(
            groups, rows, zeros(3, dtype=torch.int64), zeros((3, 2000)),
            zeros((3, 2, 2), dtype=torch.int64), zeros((3, 2000)),
            zeros((2, 1200), dtype=torch.int64),
        )  # fmt: skip
        for generations, req_indices, starts, seq_lens, tokens in steps:
            state.generations.copy_(generations)
            ops.gather_block_tables(state, req_indices, starts, seq_lens, tokens)
            tables = state.batch.cpu().split_with_sizes(widths, 1)
            for table, size in zip(tables, block_sizes, strict=True):
                needed = torch.arange(table.shape[1]) * size < seq_lens.cpu()[:, None]
                found.append(table[needed])
            found.append(state.slot_mappings.clone())
        return found

    steps = [
        ([1, 0, 2], [2, -1, 0], [0, 1100, 1101, 1102], [18_000, 0, 48], 1107),
        ([1, 0, 3], [0, 2, -1], [0, 1, 31, 31], [49, 30, 0], 31),
    ]
    bench.compare(
        run,
        _ints([[0, block_sizes[0]], [widths[0], block_sizes[1]]]),
        torch.randint(2**31, (3, 2, sum(widths)), dtype=torch.int32),
        [(*map(torch.tensor, step[:2]), *map(_ints, step[2:4]), step[4]) for step in steps],
    )


def _rows(op: Any, bench: Bench) -> None:
    for dtype in torch.int32, torch.int64:
        table, batch = (torch.randint(1 << 30, (4, 1100), dtype=dtype)[1:] for _ in range(2))
        bench.compare(op, table, torch.tensor([2, -1, 0]), batch)


def _make_state(width: int) -> DecodeState:
    """Make three requests, the second with room for only one more token."""
    return DecodeState(
        last_tokens=torch.tensor([2, 5, 6]),
        num_computed=_ints([1, 4, 2]),
        lengths=_ints([2, 5, 3]),
        token_ids=torch.randint(20, 99, (3, 6), dtype=torch.int32),
        result_row=_ints([1]),
        results=torch.full((3, 3 * width), 99, dtype=torch.int32),
        drafts=torch.tensor([[7, 7], [8, -1], [3, 3]]) if width > 1 else None,
    )


def _begin_decode(bench: Bench) -> None:
    for width in 1, 3:
        state, (tokens, positions) = _make_state(width), torch.full((2, 3 * width), 99)
        state.result_row.fill_(1 if width == 1 else 2)  # The last row wraps round.
        requests = torch.tensor([1, -1, 0])
        bench.compare(ops.begin_decode, state, requests, tokens, positions, _ints([99] * 3))


def _end_decode(bench: Bench) -> None:
    requests, counts = torch.tensor([1, -1, 0]), torch.randint(3, (3, 10), dtype=torch.int32)
    bench.compare(ops.end_decode, _make_state(1), requests, torch.tensor([7, 8, 9]))
    sampled = torch.tensor([[6, 4, -1], [1, -1, -1], [7, 7, 9]])
    bench.compare(ops.end_decode, _make_state(3), requests, sampled, counts)


def _copy_ranges(bench: Bench) -> None:
    """Whole words in more ranges than a launch has programs, and then bytes at odd addresses."""

    def run(source: torch.Tensor, target: torch.Tensor, lengths: list[int]) -> None:
        sizes = torch.tensor(lengths, device="cpu")
        starts = (sizes + 16).cumsum(0) - sizes
        places = len(target) - starts - sizes  # in reverse order
        addresses = source.data_ptr() + starts, target.data_ptr() + places
        ops.copy_ranges(*addresses, sizes, source.device)

    for lengths in [40_000, 0, *[64] * 20], [5, 9_001]:
        source, target = (torch.randint(256, (48_000,), dtype=torch.uint8) for _ in range(2))
        bench.compare(run, source, target, lengths)


def _append_draft(bench: Bench) -> None:
    """The slots pass 32 bits, and the second draft of the first row lies beyond its table."""
    requests, sampled = torch.tensor([1, -1, 0]), torch.tensor([3, 0, 2])
    table = torch.randint(2**30, 2**31, (3, 4), dtype=torch.int32)[:, :1]
    for index, offsets in enumerate((None, torch.tensor([0, 4, 4, 9]))):
        bench.compare(ops.append_draft, _make_state(3), requests, sampled, index, table, 5, offsets)


_of_integers = partial(Check, dtypes=(torch.float32,))
CHECKS = [
    _of_integers("gather_block_tables", _block_tables),
    _of_integers("gather_rows", partial(_rows, ops.gather_rows)),
    _of_integers("scatter_rows", partial(_rows, ops.scatter_rows)),
    _of_integers("begin_decode", _begin_decode),
    _of_integers("end_decode", _end_decode),
    _of_integers("copy_ranges", _copy_ranges),
    _of_integers("append_draft", _append_draft),
]
