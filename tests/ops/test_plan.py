"""The attention plan, with an H100's tiles and limits on either target."""

from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.helpers import batch_of, check_attention, ints
from tests.support import DEVICE
from vllm_plugin import ops
from vllm_plugin.ops import reference, runtime
from vllm_plugin.ops.attention.samples import assert_attention_close
from vllm_plugin.ops.tiles import TilePolicy

SHAPE = ops.AttentionShape(32, 8, 128, 128, torch.bfloat16)


@pytest.fixture
def h100():
    limits = runtime.make_runtime(torch.device(DEVICE)).limits
    limits = replace(limits, arch="sm_90", multiprocessors=132, shared_memory=232_448)
    runtime.configure(runtime.Runtime(replace(limits, dependent_launch=True), TilePolicy()))
    yield
    runtime.configure(None)


def plan_for(requests, shape=SHAPE, padding=0):
    query_lens, seq_lens = zip(*requests, strict=True)
    return ops.plan_attention(
        ints([0, *query_lens]).cumsum(0, dtype=torch.int32),
        ints(seq_lens),
        shape,
        num_tokens=sum(query_lens) + padding,
        max_query_len=max(query_lens),
        max_seq_len=1 << 20,
    )


def records(table):
    return table[1 : 1 + table[0, 0]].tolist()


def test_one_long_request_among_short_ones_is_split_by_its_length(h100):
    (pass_,) = plan_for([(1, 256)] * 63 + [(1, 65_536)]).passes
    keys = [tile[7] - tile[6] for tile in records(pass_.buffers.work_tiles)]
    assert sum(keys) == 63 * 256 + 65_536
    assert max(keys) <= 1.1 * sum(keys) / pass_.buffers.tiles_per_wave + pass_.buffers.tile.keys


def test_requests_left_over_after_a_full_wave_are_split_to_fill_another(h100):
    (pass_,) = plan_for([(1, 4096)] * 80 + [(1, 0)] * 16).passes
    keys = [tile[7] - tile[6] for tile in records(pass_.buffers.work_tiles)]
    assert pass_.buffers.tiles_per_wave == 66
    assert keys == [4096] * 66 + [1024] * 4 * 14 + [0] * 16
    assert len(keys) <= pass_.max_work_tiles
    assert len(records(pass_.buffers.merges)) == 14 <= pass_.max_merges


def test_a_short_chunk_on_a_long_context_fills_the_device(h100):
    (pass_,) = plan_for([(64, 100_000)]).passes
    assert len(records(pass_.buffers.work_tiles)) * SHAPE.kv_heads >= 0.9 * 132


def test_a_prompt_starts_with_its_longest_tile(h100):
    (pass_,) = plan_for([(2048, 2048)]).passes
    ends = [tile[7] for tile in records(pass_.buffers.work_tiles)]
    assert ends == sorted(ends, reverse=True)


DECODES = [(1, 600 + 37 * n % 1200) for n in range(60)]


@pytest.mark.parametrize(
    ("prompts", "least", "most"),
    [
        ([(324, 964)], 20, 35),
        ([(20, 20)] * 60, 25, 40),  # Each tile costs more than its few keys.
        ([(2048, 8192)], 90, 100),
    ],
)
def test_prompts_take_a_share_of_the_sms_by_their_cost(h100, prompts, least, most):
    prefill, _ = plan_for(DECODES + prompts).passes
    assert least <= prefill.work_tiles[0, 2] <= most
    assert not records(prefill.buffers.merges)


def test_a_short_chunk_on_a_long_context_is_split_for_its_share(h100):
    prefill, _ = plan_for([*DECODES, (32, 30_000)]).passes
    share = int(prefill.work_tiles[0, 2])
    assert len(records(prefill.work_tiles)) * SHAPE.kv_heads == pytest.approx(1.32 * share, abs=8)


@pytest.mark.parametrize("prompts", [[], [(100, 100)]])
def test_the_longest_decodes_start_first(h100, prompts):
    requests = [*5 * DECODES, (1, 0), *prompts]
    decode = plan_for(requests, padding=1).passes[-1]
    order = [tile[4] for tile in records(decode.work_tiles)]
    expected = sorted(range(301), key=lambda request: -requests[request][1])
    assert order == [*expected, len(requests)]


def test_a_split_decode_starts_by_the_length_of_its_splits(h100):
    (pass_,) = plan_for([(1, 1024)] * 64 + [(1, 1280)] * 2 + [(1, 1536)] * 11).passes
    keys = [tile[7] - tile[6] for tile in records(pass_.work_tiles)]
    assert keys == [1280] * 2 + [1024] * 64 + [256] * 6 * 11


def test_attention_is_right_under_a_plan_for_passes_side_by_side(h100):
    sizes = {"heads": 4, "kv_heads": 2, "head_size": 64}
    batch = batch_of([(1, 70), (1, 900), (40, 1300), (1, 5), (1, 300), (9, 9)], **sizes)
    plan = batch.plan()
    assert all(records(pass_.buffers.merges) for pass_ in plan.passes)
    own = runtime.make_runtime(torch.device(DEVICE))
    with runtime.using(own):  # The interpreter has no PDL.
        check_attention(batch, plan=plan)


REQUESTS = st.tuples(
    st.one_of(st.integers(0, 5), st.integers(6, 700)), st.integers(0, 200_000)
).map(lambda pair: (pair[0], sum(pair)))


@pytest.mark.parametrize(("heads", "window"), [(32, None), (40, 4096), (568, None)])
@settings(max_examples=15)
@given(st.lists(REQUESTS, min_size=1, max_size=8), st.integers(0, 40))
def test_work_tiles_fit_the_grid_and_cover_each_query_tile_once(
    h100, heads, window, requests, padding
):
    shape = replace(SHAPE, heads=heads, window=window)
    covered_rows = 0
    for pass_ in plan_for(requests, shape, padding).passes:
        buffers = pass_.buffers
        assert buffers.work_tiles[0, 0] <= pass_.max_work_tiles < len(buffers.work_tiles)
        assert buffers.merges[0, 0] <= pass_.max_merges
        work_tiles = records(buffers.work_tiles)
        partials = sorted(tile[3] for tile in work_tiles if tile[3] >= 0)
        assert partials == list(range(len(partials)))
        assert len(partials) <= buffers.tiles_per_wave

        query_tiles = defaultdict(list)
        for _, query_len, first_row, _, request, context, start, end in work_tiles:
            query_tiles[request, query_len, first_row, context] += (
                [(start, end)] if start < end else []
            )
        for (_, query_len, first_row, context), splits in query_tiles.items():
            rows = min(buffers.tile.rows, query_len * shape.group - first_row)
            covered_rows += rows
            first = context + first_row // shape.group
            last = context + (first_row + rows - 1) // shape.group
            bounds = [max(0, first - window + 1) if window else 0, *(end for _, end in splits)]
            assert [start for start, _ in splits] == bounds[:-1]
            assert bounds[-1] == max(0, last + 1)
    assert covered_rows == (sum(q for q, _ in requests) + padding) * shape.group


def test_more_requests_than_the_plan_kernel_reads_at_once(h100):
    (pass_,) = plan_for([(1, 1 + n) for n in range(260)]).passes
    assert [tile[7] for tile in records(pass_.buffers.work_tiles)] == list(range(260, 0, -1))


def test_a_workspace_refuses_what_it_has_no_room_for():
    workspace = ops.AttentionWorkspace(SHAPE, DEVICE, max_tokens=4, max_requests=1)
    lengths, bounds = (ints([0, 5]), ints([5])), {"max_query_len": 5, "max_seq_len": 5}
    with pytest.raises(ValueError, match=r"^workspace holds 4 tokens"):
        ops.plan_attention(*lengths, SHAPE, num_tokens=5, **bounds, workspace=workspace)
    with pytest.raises(ValueError, match=r"^workspace was made for"):
        ops.plan_attention(
            *lengths, replace(SHAPE, window=3), num_tokens=4, **bounds, workspace=workspace
        )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_only_a_workspaces_latest_plan_is_accepted(mode):
    with mode():
        first, second = batch_of([(1, 20), (1, 50)]), batch_of([(1, 70), (1, 9)])
        workspace = ops.AttentionWorkspace(first.shape(), DEVICE, max_tokens=2, max_requests=2)
        own, stale = first.plan(), first.plan(workspace=workspace)
        latest = second.plan(workspace=workspace)
        with pytest.raises(ValueError, match=r"^plan is stale: its workspace has made another"):
            check_attention(first, plan=stale)
        with pytest.raises(ValueError, match=r"^plan was made for another query_start_loc"):
            check_attention(first, plan=latest)
        with pytest.raises(ValueError, match=r"^workspace holds"):  # which overwrites nothing
            batch_of([(3, 3)]).plan(workspace=workspace)
        check_attention(first, plan=own)
        check_attention(second, plan=latest)
        check_attention(replace(second, seq_lens=second.seq_lens[:]), plan=latest)


@pytest.mark.parametrize("name", ["query_start_loc", "seq_lens", "block_table"])
def test_a_plan_is_refused_for_another_tensor_or_one_that_was_written(splitting, name):
    batch = batch_of([(1, 20), (1, 50)])
    plan, other = batch.cascade_plan(), getattr(batch, name).flip(0)
    with pytest.raises(ValueError, match=rf"^plan was made for another {name}"):
        check_attention(replace(batch, **{name: other}), plan=plan)
    getattr(batch, name).copy_(other)
    with pytest.raises(ValueError, match=rf"^plan is stale: {name} has been written"):
        check_attention(batch, plan=plan)


def test_a_plan_without_cascade_attention_serves_any_block_table():
    batch = batch_of([(1, 32), (1, 32)])
    check_attention(replace(batch, block_table=batch.block_table.flip(0)), plan=batch.plan())


@pytest.mark.gpu
def test_a_cuda_graph_follows_each_new_plan():
    batch = batch_of([(1, 20_480)] * 4, heads=32, kv_heads=8, head_size=128)
    workspace = ops.AttentionWorkspace(SHAPE, DEVICE, max_tokens=4, max_requests=4)

    def plan(max_seq_len):
        bounds = {"max_query_len": 1, "max_seq_len": max_seq_len}
        return ops.plan_attention(
            *batch.tensors[4:], SHAPE, num_tokens=4, **bounds, workspace=workspace
        )

    options = {**batch.bounds, "scale": batch.scale, "plan": plan(20_480)}
    ops.paged_attention(*batch.tensors, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ops.paged_attention(*batch.tensors, **options)
    for lengths in [5, 20_000, 9, 1], [3000] * 4, [7, 8, 0, 0]:
        batch.seq_lens.copy_(ints(lengths))
        batch.query_start_loc[1:] = (batch.seq_lens > 0).cumsum(0)
        torch.cuda.set_sync_debug_mode("error")
        try:
            plan(max(lengths))
            graph.replay()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_attention_close(out, reference.paged_attention(*batch.tensors, scale=batch.scale))
