"""Cascade attention: its results, and that shared prefixes are read once."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.helpers import DTYPES, batch_of, check_attention, randn
from vllm_plugin import ops
from vllm_plugin.ops import reference
from vllm_plugin.ops.attention.samples import assert_attention_close, share_blocks


def keys_read(plan):
    """Count the keys that each pass reads, for one KV head."""
    tables = [pass_.work_tiles[1 : 1 + pass_.work_tiles[0, 0]] for pass_ in plan.passes]
    return [int((each[:, 7] - each[:, 6]).sum()) for each in tables]


def two_groups(**layer):
    """Make two groups, interleaved with each other and with requests that share nothing."""
    batch = batch_of([(1, length) for length in (400, 300, 90, 390, 257, 385, 500)], **layer)
    share_blocks(batch, [0, 3, 5], 384)
    share_blocks(batch, [1, 4], 256)
    return batch


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_group_reads_its_prefix_once(either_tiles, dtype):
    batch = two_groups(dtype=dtype, padding_tokens=2)
    check_attention(batch, plan=(plan := batch.cascade_plan()))
    assert keys_read(plan) == [384 + 256, batch.seq_lens.sum() - 3 * 384 - 2 * 256]


@pytest.mark.parametrize(
    "layer",
    [
        {"heads": 10, "kv_heads": 2, "head_size": 80},
        {"heads": 2, "kv_heads": 2, "head_size": 192, "value_size": 128, "block_size": 64},
        {"heads": 32, "kv_heads": 1, "head_size": 32, "block_size": 128},
    ],
    ids=str,
)
def test_other_layers_with_every_feature(splitting, layer):
    batch, per_head = two_groups(**layer), randn(layer["heads"], dtype=torch.float32)
    options = {"softcap": 3.0, "sinks": per_head, "alibi_slopes": per_head.abs() / 50}
    check_attention(batch, plan=(plan := batch.cascade_plan()), **options)
    assert keys_read(plan)[0] >= 384 + 256


def test_groups_take_the_depth_that_saves_the_most_reads():
    batch = batch_of([(1, 1100)] * 6)
    share_blocks(batch, range(6), 128)
    share_blocks(batch, [1, 2, 4], 1024)
    check_attention(batch, plan=(plan := batch.cascade_plan()))
    assert keys_read(plan)[0] == 128 + 1024


def test_a_common_block_after_different_ones_is_no_prefix():
    batch = batch_of([(1, 300)] * 3)
    batch.block_table[:, 1:16] = batch.block_table[0, 1:16]
    check_attention(batch, plan=(plan := batch.cascade_plan()))
    assert keys_read(plan) == [0, 900]


@pytest.mark.parametrize("max_query_len", [1, 40], ids=["too small a bound", "mixed"])
def test_requests_with_more_tokens_read_their_own(splitting, max_query_len):
    batch = batch_of([(1, 300), (40, 330), (3, 290), (0, 0), (1, 270)])
    share_blocks(batch, [0, 1, 2, 4], 256)
    check_attention(batch, plan=(plan := batch.cascade_plan(max_query_len=max_query_len)))
    assert keys_read(plan)[0] == 256


@settings(max_examples=8)
@given(st.data())
def test_random_trees_of_prefixes(splitting, data):
    lengths = data.draw(st.lists(st.integers(1, 260), min_size=2, max_size=14))
    batch = batch_of([(1, length) for length in lengths], heads=7, kv_heads=1, block_size=48)
    requests = st.lists(st.integers(0, len(lengths) - 1), min_size=2, unique=True)
    for members in data.draw(st.lists(requests, min_size=1, max_size=3)):
        share_blocks(batch, members, data.draw(st.integers(48, 260)))
    check_attention(batch, plan=batch.cascade_plan())


def test_a_plan_refuses_a_cache_of_other_blocks():
    batch = two_groups()
    other = replace(two_groups(block_size=32), q=batch.q)
    with pytest.raises(ValueError, match="plan was made for blocks of 16, not 32"):
        check_attention(other, plan=batch.cascade_plan())


@pytest.mark.gpu
def test_a_cuda_graph_follows_groups_as_they_form():
    batch = batch_of([(1, 8192 + 3 * n) for n in range(64)], heads=16, kv_heads=4, head_size=128)

    def attend():
        plan = batch.cascade_plan()
        return ops.paged_attention(*batch.tensors, **batch.bounds, scale=batch.scale, plan=plan)

    attend()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend()
    for members, keys in (range(2), 0), (range(0, 64, 3), 2000), (range(64), 8000):
        share_blocks(batch, members, keys)
        graph.replay()
        assert_attention_close(out, reference.paged_attention(*batch.tensors, scale=batch.scale))
