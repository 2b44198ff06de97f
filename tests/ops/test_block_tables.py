import itertools
import random

import numpy as np
import pytest
import torch

from tests.ops.helpers import ints
from tests.support import DEVICE
from vllm_plugin.compat.views import shared_integers
from vllm_plugin.ops.step.block_tables import PinnedBlockTables
from vllm_plugin.ops.step.decode_state import DecodeState, begin_decode, end_decode
from vllm_plugin.ops.step.drafting import append_draft
from vllm_plugin.ops.step.rows import gather_rows, scatter_rows

BLOCK_SIZES, WIDTHS = [16, 48], [1500, 500]


def apart(shape):
    return np.zeros(shape, np.int32), torch.zeros(shape, dtype=torch.int32, device=DEVICE)


def make_tables(steps_in_flight=2, staged=False):
    return PinnedBlockTables(
        BLOCK_SIZES,
        WIDTHS,
        max_requests=4,
        max_tokens=5000,
        steps_in_flight=steps_in_flight,
        pin=apart if staged else lambda shape: shared_integers(shape, torch.device(DEVICE)),
        staged=staged,
    )


def gather(tables, batch, padding=0):
    """Gather a batch of (request index, query length, sequence length), and count its tokens."""
    req_indices, query_lens, seq_lens = zip(*batch, strict=True)
    starts = [0, *itertools.accumulate(query_lens)]
    tables.slot_mappings.fill_(-7)
    tables.gather(
        ints(req_indices, torch.int64), ints(starts), ints(seq_lens), starts[-1] + padding
    )
    return starts[-1] + padding


def check_step(tables, blocks, batch, padding=0):
    tokens = gather(tables, batch, padding)
    for group, size in enumerate(BLOCK_SIZES):
        expected = []
        for row, (req_idx, query_len, seq_len) in enumerate(batch):
            if req_idx < 0:
                expected += [-1] * query_len
                continue
            ids, needed = blocks[req_idx][group], -(-seq_len // size)
            assert tables.batch_tables[group][row, :needed].tolist() == ids[:needed]
            positions = range(seq_len - query_len, seq_len)
            expected += [ids[at // size] * size + at % size for at in positions]
        written = tables.slot_mappings[group, : tokens + 1].tolist()
        assert written == [*expected, *[-1] * padding, -7]


@pytest.mark.parametrize("staged", [False, True])
def test_random_admissions_and_appends_give_the_right_tables_and_slots(staged):
    """Block ids are large enough for KV-cache slots to pass 32 bits."""
    generator, tables = random.Random(0), make_tables(staged=staged)
    blocks, lengths = {}, {}
    for _ in range(25):
        batch = []
        for req_idx in generator.sample(range(4), generator.randint(1, 3)):
            if req_idx not in blocks or lengths[req_idx] > 21_000 or generator.random() < 0.2:
                tables.assign(req_idx)
                blocks[req_idx], lengths[req_idx] = [[], []], generator.choice([0, 48, 17_000])
            query_len = generator.choice([1, 1, 1, 30, 1100])
            lengths[req_idx] += query_len
            new = [
                generator.sample(range(2**31), -(-lengths[req_idx] // size) - len(held))
                for size, held in zip(BLOCK_SIZES, blocks[req_idx], strict=True)
            ]
            tables.append(req_idx, new)
            blocks[req_idx] = [held + ids for held, ids in zip(blocks[req_idx], new, strict=True)]
            batch.append((req_idx, query_len, lengths[req_idx]))
        tables.publish_generations()
        check_step(tables, blocks, [*batch, (-1, 1, 0)], padding=generator.choice([0, 5]))


@pytest.mark.parametrize("steps_in_flight", [2, 4])
def test_a_step_that_runs_late_still_reads_its_own_requests_blocks(steps_in_flight):
    tables = make_tables(steps_in_flight)
    tables.assign(1)
    tables.append(1, [[11, 12], [13]])
    tables.publish_generations()
    # The host goes on to later steps. Their generations are copied behind the step under test.
    for later in range(steps_in_flight - 1):
        tables.assign(1)
        tables.append(1, [[90 + later] * 2, [99]])
    check_step(tables, {1: [[11, 12], [13]]}, [(1, 20, 20)])


def test_a_block_id_is_read_from_the_host_once():
    tables = make_tables()
    tables.assign(0)
    tables.append(0, [[5, 6], [7]])
    tables.publish_generations()
    check_step(tables, {0: [[5, 6], [7]]}, [(0, 32, 32)])
    tables._host_rows[:] = -1
    tables.append(0, [[8], []])
    check_step(tables, {0: [[5, 6, 8], [7]]}, [(-1, 1, 0), (0, 1, 33)])


def test_a_row_cannot_overflow_into_the_next_group():
    with pytest.raises(ValueError, match="group 0 1501 blocks long"):
        make_tables().append(0, [[1] * 1501, []])


def test_with_drafts_only_the_tokens_that_stand_are_appended_and_counted():
    results, on_device = shared_integers((1, 9), torch.device(DEVICE))
    token_ids, counts = ints([[1, 2, 0, 0, 0], [3, 4, 5, 0, 0]]), ints([[0] * 10] * 2)
    last, drafts = ints([2, 5], torch.int64), ints([[7, 7], [8, -1]], torch.int64)
    state = DecodeState(last, ints([1, 2]), ints([2, 3]), token_ids, ints([0]), on_device, drafts)
    req_indices = ints([1, -1, 0], torch.int64)
    tokens, positions, seq_lens = *ints([[99] * 9] * 2, torch.int64), ints([99] * 3)
    begin_decode(state, req_indices, tokens, positions, seq_lens)
    assert tokens.tolist() == [5, 8, -1, 0, -1, -1, 2, 7, 7]
    assert positions.tolist() == [2, 3, 4, 0, 1, 2, 1, 2, 3]
    assert seq_lens.tolist() == [5, 3, 4]
    end_decode(state, req_indices, ints([6, -1, -1, 1, -1, -1, 7, 7, 9], torch.int64), counts)
    assert token_ids.tolist() == [[1, 2, 7, 7, 9], [3, 4, 5, 6, 0]]
    assert [part.tolist() for part in state[:3]] == [[9, 6], [4, 3], [5, 4]]
    assert counts.tolist() == [[0, 0, 0, 0, 0, 0, 0, 2, 0, 1], [0, 0, 0, 0, 0, 0, 1, 0, 0, 0]]
    assert results.tolist() == [[6, -1, -1, 0, 0, 0, 7, 7, 9]]


def test_a_draft_is_stored_and_becomes_the_input_of_the_next_pass():
    drafts, unused = ints([[50, 51], [60, 61], [70, 71]], torch.int64), ints([0])
    state = DecodeState(unused, ints([15, 3, 40]), *[unused] * 4, drafts)
    req_indices, sampled = ints([1, -1, 0], torch.int64), ints([2, 1, 0], torch.int64)
    table, offsets = ints([[7, 8], [0, 0], [5, 9]]), ints([10, 20, 30], torch.int64)
    inputs = append_draft(state, req_indices, sampled, 1, table, 16, offsets)
    assert drafts.tolist() == [[50, 10], [60, 32], [70, 71]]
    assert [each.tolist() for each in inputs[:3]] == [[32, 21, 10], [4, 0, 16], [5, 0, 17]]
    assert inputs.slots.tolist() == [7 * 16 + 4, -1, 9 * 16]
    with pytest.raises(ValueError, match="index is 2, and the state has 2 drafts"):
        append_draft(state, req_indices, sampled, 2, table, 16)


def test_rows_are_copied_by_request_index_and_padding_touches_no_table():
    memory = torch.arange(4 * 1100, device=DEVICE).view(4, 1100)
    table, req_indices, batch = memory[1:], ints([2, -1, 0]), torch.empty_like(memory[1:])
    expected = memory.clone()
    gather_rows(table, req_indices, batch)
    assert torch.equal(batch, torch.stack([table[2], 0 * table[0], table[0]]))
    scatter_rows(table, req_indices, batch + 5)
    expected[[1, 3]] += 5
    assert torch.equal(memory, expected)


def test_begin_and_end_decode_advance_requests_and_skip_padding():
    results, on_device = shared_integers((2, 3), torch.device(DEVICE))
    token_ids = ints([[1, 2, 0], [3, 4, 5], [6, 0, 0]])
    last, computed = ints([2, 5, 6], torch.int64), ints([1, 2, 0])
    state = DecodeState(last, computed, ints([2, 3, 1]), token_ids, ints([1]), on_device)
    req_indices = ints([1, -1, 0], torch.int64)
    tokens, positions, seq_lens = req_indices + 99, req_indices + 99, ints([99] * 3)
    begin_decode(state, req_indices, tokens, positions, seq_lens)
    assert [tokens.tolist(), positions.tolist(), seq_lens.tolist()] == [
        [5, 0, 2],
        [2, 0, 1],
        [3, 0, 2],
    ]
    end_decode(state, req_indices, ints([70, 80, 90], torch.int64))
    assert token_ids.tolist() == [[1, 2, 90], [3, 4, 5], [6, 0, 0]]  # the second row was full
    assert [part.tolist() for part in state[:3]] == [[90, 70, 6], [2, 3, 0], [3, 4, 1]]
    assert results.tolist() == [[70, 0, 90], [0, 0, 0]]
