"""Indices out of range, extreme scalars and empty batches. The sampler's are in its own file."""

from dataclasses import replace

import pytest
import torch

from tests.ops.helpers import DTYPES, batch_of, ints, randn
from tests.support import DEVICE
from vllm_plugin import ops
from vllm_plugin.ops import reference
from vllm_plugin.ops.attention.samples import assert_attention_close
from vllm_plugin.ops.matmul.samples import make_weight
from vllm_plugin.ops.samples import (
    assert_experts_close,
    assert_rounded,
    make_cos_sin_cache,
    make_experts,
)
from vllm_plugin.ops.shapes import FP8, ExpertsShape

ROTATING = ["rotary_embedding", "norm_rotate_and_cache", "write_latent_cache"]
CACHING = ["write_kv_cache", "norm_rotate_and_cache", "write_latent_cache"]


def rotate_or_cache(op, positions, slots, table, cache, eps=1e-6, fill=randn):
    """Runs `op` on keys of one head of 32, and returns q and k side by side, before and after."""
    qkv, gain = fill(len(slots), 4, 32), torch.ones(32, device=DEVICE)
    before, (q, k, v) = qkv.clone(), qkv.split([2, 1, 1], 1)
    caches = cache[:, :, None].chunk(2, 3)
    if op == "rotary_embedding":
        ops.rotary_embedding(positions, q, k, table)
    elif op == "write_kv_cache":
        ops.write_kv_cache(k, v, *caches, slots)
    elif op == "norm_rotate_and_cache":
        norm = {} if eps else {"q_weight": gain, "k_weight": gain}
        ops.norm_rotate_and_cache(positions, q, k, v, table, *caches, slots, eps=eps, **norm)
    else:  # The latent's rotated half is where v would be.
        latent = qkv[:, 2:].flatten(1)
        ops.write_latent_cache(positions, q, latent, gain, table, cache, slots, eps=eps, neox=True)
        return before[:, [0, 1, 3]], qkv[:, [0, 1, 3]]
    return before[:, :3], qkv[:, :3]


@pytest.mark.parametrize("op", ROTATING)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_position_outside_the_table_gives_nan_for_that_token_alone(op, dtype):
    table = make_cos_sin_cache(30, 32, DEVICE).to(dtype)[10:20]  # among rows that look right
    positions = ints([0, 9, 10, -1, 2**32 + 1, 2**62, -(2**62)], torch.int64)
    before, after = rotate_or_cache(op, positions, ints(range(7)), table, randn(1, 16, 64))
    assert_rounded(after[:2], reference.rotate(positions[:2], before[:2], table))
    assert after[2:].isnan().all()


@pytest.mark.parametrize("op", CACHING)
@pytest.mark.parametrize("stored", [torch.bfloat16, FP8])
def test_a_slot_outside_the_cache_is_skipped(op, stored):
    memory = torch.zeros((6, 16, 64), device=DEVICE).to(stored)
    slots = ints([0, 31, 32, 47, -2, -17, 2**32 + 1, 2**62], torch.int64)
    rotate_or_cache(op, ints(range(8)), slots, make_cos_sin_cache(8, 32, DEVICE), memory[2:4])
    assert memory.float().flatten(0, 1).any(1).nonzero().flatten().tolist() == [32, 63]


def experts(quantised, x, w13, w2, *picks, **options):
    """Returns the op's result, and the weights' exact values."""
    if not quantised:
        return ops.fused_experts(x, w13, w2, *picks, **options), (w13, w2)
    made = [make_weight("FP8 by channel", each.shape, x.dtype, DEVICE) for each in (w13, w2)]
    weights = [replace(weight, fp8_inputs=False) for weight, _ in made]
    return ops.quantised_experts(x, *weights, *picks, **options), [values for _, values in made]


@pytest.mark.parametrize("quantised", [False, True])
@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("places", [None, [3, 4, -5, 2**32], []])
def test_an_expert_out_of_range_adds_nothing(quantised, tokens, places):
    x, w13, w2, shares, _ = make_experts(ExpertsShape(8, 64, 32, 8, torch.bfloat16), tokens, DEVICE)
    ids = ints([[0, 1, 2, 3, 4, -2, 2**32 + 1, -(2**40)]] * tokens, torch.int64)
    expert_map = None if places is None else ints([*places, 0], torch.int64)[:-1]
    out, exact = experts(quantised, x, w13[:4], w2[:4], shares, ids, expert_map=expert_map)
    if places == []:
        assert not out.any()
    else:
        used = ids[:, :4] if places is None else ids[:, :1] + 3
        assert_experts_close(out, reference.fused_experts(x, *exact, shares, used))


def normed(x, eps):
    """Yields a call of each op that norms rows."""
    gain, (weight, _) = randn(128), make_weight("FP8 by channel", (32, 128), x.dtype, DEVICE)
    yield lambda: ops.rms_norm(x, gain, eps)
    yield lambda: ops.add_rms_norm(x, x, gain, eps)[0]
    yield lambda: ops.layer_norm(x, gain, None, eps)
    yield lambda: ops.rms_norm_into(stream := torch.zeros_like(x), x, gain, eps) or stream
    yield lambda: ops.linear(x, randn(32, 128), norm_weight=gain, eps=eps)
    yield lambda: ops.quantised_linear(x, weight, norm_weight=gain, eps=eps)


@pytest.mark.parametrize("rows", [0, 1, 5, 70])
@pytest.mark.parametrize("eps", [0, 1e-50])
def test_rows_of_zeros_stay_zeros_without_eps(rows, eps):
    for op in normed(0 * randn(rows, 128), eps):
        assert len(out := op()) == rows
        assert not out.any()
    x = 1e-12 * randn(rows, 128)
    torch.testing.assert_close(ops.rms_norm(x, None, eps), reference.rms_norm(x, None, 0).to(x))


@pytest.mark.parametrize("op", ROTATING[1:])
def test_heads_of_zeros_are_cached_as_zeros_without_eps(op):
    index, table, cache = ints(range(16)), make_cos_sin_cache(16, 32, DEVICE), randn(1, 16, 64)
    _, after = rotate_or_cache(op, index, index, table, cache, 0, lambda *size: 0 * randn(*size))
    assert not after.any()
    assert not cache.any()


@pytest.mark.parametrize("eps", [-1e-6, torch.nan])
def test_an_eps_below_zero_is_refused(eps):
    for op in normed(randn(1, 128), eps):
        with pytest.raises(ValueError, match=r"^eps must be 0 or more"):
            op()


@pytest.mark.parametrize("dtype", DTYPES)
def test_activations_reach_their_limits_and_pass_nan_on(dtype):
    gate = ints([-torch.inf, torch.inf, torch.nan], dtype)
    x, expected = torch.cat([gate, torch.ones_like(gate)]), gate.relu()
    results = ops.silu_and_mul(x), ops.gelu_and_mul(x), ops.gelu(gate, approximate="tanh")
    for out in results:
        torch.testing.assert_close(out, expected, equal_nan=True)


@pytest.mark.parametrize(
    ("extreme", "limit"),
    [
        ({"softcap": 1e9}, {}),
        ({"softcap": torch.inf}, {}),
        ({"softcap": 1e-50}, {"scale": 0.0}),
        ({"scale": 1e-50}, {"scale": 0.0}),
        ({"window": 2**31 - 1}, {}),
        ({"window": 2**40}, {}),
    ],
)
def test_attention_reaches_its_limit_at_extreme_scalars(either_tiles, extreme, limit):
    batch = batch_of([(1, 140), (20, 90)])
    batch.q[0, 0] = 0
    out = ops.paged_attention(*batch.tensors, **batch.bounds, **{"scale": 0.1, **extreme})
    expected = reference.paged_attention(*batch.tensors, **{"scale": 0.1, **limit})
    assert_attention_close(out, expected)


def test_infinite_sinks_take_all_of_the_weight_or_none(either_tiles):
    batch, sinks = batch_of([(1, 140), (20, 90)]), ints([1, 1, -1, -1]) * torch.inf
    out = ops.paged_attention(*batch.tensors, **batch.bounds, scale=0.1, sinks=sinks)
    assert not out[:, :2].any()
    assert_attention_close(out[:, 2:], reference.paged_attention(*batch.tensors, scale=0.1)[:, 2:])


@pytest.mark.parametrize("requests", [0, 1])
@pytest.mark.parametrize("tokens", [0, 3])
def test_attention_without_requests_or_tokens(requests, tokens):
    batch = batch_of([(0, 0)], padding_tokens=tokens)
    batch.block_table, batch.seq_lens = batch.block_table[:requests], batch.seq_lens[:requests]
    batch.query_start_loc = batch.query_start_loc[: requests + 1]
    out = ops.paged_attention(*batch.tensors, **batch.bounds, scale=0.1)
    assert torch.equal(out, torch.zeros_like(batch.q))


def test_empty_batches_give_empty_results():
    x, index, cache = randn(0, 64), ints([], torch.int64), torch.zeros_like(randn(1, 16, 64))
    for op in {*ROTATING, *CACHING}:
        rotate_or_cache(op, index, index, make_cos_sin_cache(8, 32, DEVICE), cache)
    assert not cache.any()
    assert ops.gelu(x).shape == (0, 64)
    assert ops.silu_and_mul(x).shape == ops.gelu_and_mul(x).shape == (0, 32)
    picks = ops.route_experts(x[:, :4], 2, renormalize=True)
    for quantised in False, True:
        assert experts(quantised, x, randn(4, 64, 64), randn(4, 64, 32), *picks)[0].shape == (0, 64)
    assert ops.sample(x, x[:, 0], index, x[:, 0], index, index).shape == (0,)
    assert [each.shape for each in ops.log_probabilities(x, index[:, None])] == [(0, 1), (0,)]
