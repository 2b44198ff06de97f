"""Attention within packed sequences equals torch's in float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.ops.helpers import ints
from tests.support import DEVICE
from vllm_plugin.ops import AttentionShape
from vllm_plugin.ops.attention.packed import packed_attention, plan_packed_attention
from vllm_plugin.ops.attention.samples import assert_attention_close


def in_float64(q, k, v, lengths, scale):
    sequences = (each.double().transpose(0, 1).split(lengths, 1) for each in (q, k, v))
    outputs = [
        F.scaled_dot_product_attention(*each, scale=scale, enable_gqa=True)
        for each in zip(*sequences, strict=True)
        if each[0].numel()
    ]
    return torch.cat(outputs, 1).transpose(0, 1)


def inputs(lengths, heads, kv_heads, size, dtype):
    """Views of one projection, and their plan."""
    qkv = torch.randn(sum(lengths), heads + 2 * kv_heads, size, device=DEVICE).to(dtype)
    starts = ints([0, *itertools.accumulate(lengths)])
    shape = AttentionShape(heads, kv_heads, size, size, dtype)
    return qkv.split([heads, kv_heads, kv_heads], 1), plan_packed_attention(starts, shape, len(qkv))


@pytest.mark.parametrize(
    "layer",
    [
        (2, 2, 72, torch.bfloat16),
        (3, 1, 72, torch.float32),
        (4, 2, 80, torch.float16),
        (2, 2, 96, torch.bfloat16),
        (2, 1, 40, torch.float16),
        (1, 1, 64, torch.float32),
        (2, 1, 128, torch.bfloat16),  # On Hopper, TMA copies from the overlapping blocks.
        (2, 2, 76, torch.bfloat16),  # These two are padded.
        (2, 2, 24, torch.bfloat16),
    ],
    ids=str,
)
def test_each_token_sees_all_of_its_sequence(either_tiles, layer):
    lengths = [3, 0, 150, 1, 37]
    qkv, plan = inputs(lengths, *layer)
    assert_attention_close(packed_attention(*qkv, plan, scale=0.1), in_float64(*qkv, lengths, 0.1))


def test_a_sequence_spans_blocks_and_ignores_its_neighbours():
    (q, k, v), plan = inputs([5, 1100, 9], 1, 1, 72, torch.bfloat16)
    for neighbour in slice(5), slice(1105, None):
        k[neighbour], v[neighbour] = torch.nan, torch.nan
    expected = in_float64(q[5:1105], k[5:1105], v[5:1105], [1100], 0.1)
    assert_attention_close(packed_attention(q, k, v, plan, scale=0.1)[5:1105], expected)


@pytest.mark.parametrize("size", [40, 72, 80, 96])
def test_a_head_ignores_the_heads_beside_it(size):
    qkv, plan = inputs([70, 9], 3, 3, size, torch.bfloat16)
    for each in qkv:
        each[:, ::2] = torch.nan
    expected = in_float64(*(each[:, 1:2] for each in qkv), [70, 9], 0.1)
    assert_attention_close(packed_attention(*qkv, plan, scale=0.1)[:, 1:2], expected)


@pytest.mark.parametrize("size", [40, 72, 80, 96])
def test_padding_rows_come_out_as_zeros_whatever_they_hold(size):
    qkv, plan = inputs([30, 11], 2, 2, size, torch.bfloat16)
    padded = (F.pad(each, (0, 0, 0, 0, 0, 5), value=torch.nan) for each in qkv)
    out = packed_attention(*padded, plan_packed_attention(plan.starts, plan.shape, 46), scale=0.1)
    assert_attention_close(out[:41], in_float64(*qkv, [30, 11], 0.1))
    assert (out[41:] == 0).all()


def test_a_plan_for_other_sizes_is_refused():
    (q, k, v), plan = inputs([4, 4], 2, 2, 72, torch.bfloat16)
    with pytest.raises(ValueError, match=r"k must have shape \[8, 2, 72\]"):
        packed_attention(q, k[..., :64], v, plan, scale=0.1)
