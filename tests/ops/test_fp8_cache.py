from dataclasses import replace

import pytest
import torch

from tests.ops.helpers import DTYPES, batch_of, check_attention, ints, randn
from tests.support import DEVICE
from vllm_plugin import ops
from vllm_plugin.ops import reference, runtime
from vllm_plugin.ops.attention import upcast
from vllm_plugin.ops.attention.samples import assert_attention_close, share_blocks
from vllm_plugin.ops.policies import WrappedTiles
from vllm_plugin.ops.samples import make_cos_sin_cache
from vllm_plugin.ops.shapes import FP8

NUMBERS = torch.arange(127, dtype=torch.uint8, device=DEVICE).view(FP8).float()  # 0 to 448


def quantised(x, scale):
    return (x.float() / scale).clamp(-448, 448).to(FP8)


def assert_same_bytes(actual, expected):
    assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))


def test_writes_round_as_torch_does_at_every_tie_and_saturate():
    ties = (NUMBERS[1:] + NUMBERS[:-1]) / 2
    beyond = torch.tensor([449, 470, 1e9, torch.inf, 1e-9, 2**-11, 0], device=DEVICE)
    k = torch.cat([NUMBERS, ties, ties * 1.0001, ties * 0.9999, beyond]).view(4, 2, 64)
    caches = torch.zeros(2, 1, 16, 2, 64, device=DEVICE).to(FP8)
    scales = {"k_scale": 0.5, "v_scale": torch.tensor(4.0, device=DEVICE)}
    ops.write_kv_cache(k / 2, -4 * k, *caches, ints([0, 1, 2, 3]), **scales)
    assert_same_bytes(caches[:, 0, :4], quantised(torch.stack([k, -k]), 1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_number_is_read_exactly(dtype):
    """A lone key's probability is 1."""
    cache = torch.zeros(1, 16, 1, 254, device=DEVICE)
    cache[0, 0, 0] = torch.cat([NUMBERS, -NUMBERS])
    q, stored = torch.zeros(1, 1, 254, dtype=dtype, device=DEVICE), cache.to(FP8)
    lengths = ints([[0]]), ints([0, 1]), ints([1])
    out = ops.paged_attention(q, stored, stored, *lengths, max_query_len=1, max_seq_len=1, scale=1)
    assert torch.equal(out.float(), cache[:, 0])


def check(requests, **layer):
    batch = batch_of(requests, **layer)
    q, k, v, *lengths = batch.tensors
    k, v = quantised(k, 0.5), quantised(v, 0.06)  # What no request owns is still NaN.
    scales = {"k_scale": torch.tensor([0.5], device=DEVICE), "v_scale": 0.06}
    options = {"scale": batch.scale, "softcap": 5.0}
    out = ops.paged_attention(q, k, v, *lengths, **batch.bounds, **scales, **options)
    expected = reference.paged_attention(
        q, k.double() * 0.5, v.double() * 0.06, *lengths, **options
    )
    assert_attention_close(out, expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_applies_both_scales(either_tiles, dtype):
    check([(1, 150), (37, 37), (3, 90)], dtype=dtype, head_size=192, value_size=80)


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("drafts", [0, 15])
def test_the_tiles_of_an_fp8_cache(head_size, drafts):
    longest = (1 + drafts, 5000) if drafts else (300, 1300)
    check([(1, 3000), longest], heads=32, kv_heads=8, head_size=head_size)


@pytest.mark.parametrize("value_size", [16, 33])
def test_values_that_cannot_be_read_in_pairs(value_size):
    check([(1, 150), (20, 20)], value_size=value_size)


@pytest.mark.parametrize(("head_size", "value_size"), [(32, 32), (64, 32), (32, 64), (160, 128)])
def test_narrow_operands_beside_wide_ones(head_size, value_size):
    check([(1, 150), (20, 20)], head_size=head_size, value_size=value_size)


def test_bf16_queries_beyond_the_range_of_fp16():
    batch = batch_of([(1, 150), (2, 90)])
    q, k, v, *lengths = batch.tensors
    k, v = quantised(k, 1), quantised(v, 1)
    expected = reference.paged_attention(q, k.double(), v.double(), *lengths, scale=0.1)
    for factor in 2.0**-40, 2.0**40:
        out = ops.paged_attention(q * factor, k, v, *lengths, **batch.bounds, scale=0.1 / factor)
        assert_attention_close(out, expected)


def test_absorbed_mla():
    batch = batch_of([(1, 300), (3, 90)], heads=16, kv_heads=1, head_size=512, value_size=64)
    q, latents, k_rope, *lengths = batch.tensors
    latents, k_rope, q_rest = quantised(latents, 0.5), quantised(k_rope, 0.5), 8 * randn(4, 16, 64)
    options = {"scale": 0.02, "q_rest": q_rest, "k_rest": k_rope, "k_scale": 0.5}
    out = ops.paged_attention(q, latents, None, *lengths, **batch.bounds, **options)
    keys = torch.cat([latents.double(), k_rope.double()], 3) * 0.5
    whole = torch.cat([q, q_rest], 2), keys, keys[..., :512]
    assert_attention_close(out, reference.paged_attention(*whole, *lengths, scale=0.02))


def test_cascade_attention():
    batch = batch_of([(1, 400), (1, 300), (1, 390)], head_size=128)
    share_blocks(batch, range(3), 256)
    k, v = quantised(batch.k_cache, 1), quantised(batch.v_cache, 1)
    batch = replace(batch, k_cache=k, v_cache=v)
    check_attention(batch, plan=batch.cascade_plan())


class UpcastingTiles(WrappedTiles):
    """Tiles that make any target upcast an FP8 cache for prefill, as Hopper does."""

    def prefill(self, shape, limits):
        return replace(self.base.prefill(shape, limits), hopper_keys=128, min_split=128)


@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.parametrize(
    ("capacity", "k_scale"), [(16, 0.3), (16, torch.tensor(0.3)), (3, 0.3)], ids=str
)
def test_a_long_prefill_is_upcast_once_if_it_fits(monkeypatch, window, capacity, k_scale):
    monkeypatch.setattr(upcast, "UPCAST_BUFFER_BYTES", capacity * 128 * 2 * 128 * 2)
    batch = batch_of([(1, 300), (260, 700), (0, 0), (40, 40)], padding_tokens=3)
    q, k, v, table, *lengths = batch.tensors
    k, v = quantised(k, 0.3), quantised(v, 0.06)
    shape, options = replace(batch.shape(window), fp8_cache=True), {"scale": 0.1, "window": window}
    k_scale = k_scale.to(DEVICE) if torch.is_tensor(k_scale) else k_scale
    chosen = runtime.runtime_for("q", q)
    limits = replace(chosen.limits, multiprocessors=24)
    with runtime.using(runtime.Runtime(limits, UpcastingTiles(chosen.tiles))):
        plan = ops.plan_attention(*lengths, shape, num_tokens=len(q), **batch.bounds)
        more = {"k_scale": k_scale, "v_scale": 0.06, "plan": plan}
        out = ops.paged_attention(q, k, v, table, *lengths, **batch.bounds, **options, **more)
    exact = k.double() * 0.3, v.double() * 0.06
    assert_attention_close(out, reference.paged_attention(q, *exact, table, *lengths, **options))
    direct, upcasted = (bool(pass_.work_tiles[0, 0]) for pass_ in plan.passes[:2])
    assert (upcasted, direct) == (capacity == 16, capacity == 3)


@pytest.mark.slow
def test_a_sum_over_128k_keys_stays_accurate():
    check([(1, 131_072)], heads=2, kv_heads=1)


def test_the_fused_writes_store_what_they_would_in_fp32():
    positions, table = ints([3, 9, 1]), make_cos_sin_cache(10, 32, DEVICE)
    qkv, latent = randn(3, 3, 2, 64, dtype=torch.float32), randn(3, 96, dtype=torch.float32)
    written = {}
    for dtype in torch.float32, FP8:
        caches = torch.zeros(2, 1, 16, 2, 64, device=DEVICE).to(dtype)
        latents = torch.zeros(1, 16, 96, device=DEVICE).to(dtype)
        (q, k, v), scales = qkv.clone(), {"k_scale": 0.5, "v_scale": 0.25}
        ops.norm_rotate_and_cache(positions, q, k, v, table, *caches, positions, **scales)
        ops.write_latent_cache(
            positions, q[..., :32], latent.clone(), v[0, 0], table, latents, positions, scale=2
        )
        written[dtype] = *caches, latents
    for exact, stored, scale in zip(*written.values(), (0.5, 0.25, 2), strict=True):
        assert_same_bytes(stored, quantised(exact, scale))
