"""The kernels' features that MLA uses."""

import pytest
import torch

from tests.ops.helpers import DTYPES, batch_of, check_attention, far_apart, ints, randn
from tests.support import DEVICE
from vllm_plugin import ops
from vllm_plugin.ops import reference
from vllm_plugin.ops.attention.samples import assert_attention_close
from vllm_plugin.ops.samples import assert_rounded, make_cos_sin_cache


def check_absorbed(requests, heads, rank, rope_size, **layer):
    batch = batch_of(requests, heads=heads, kv_heads=1, head_size=rank + rope_size, **layer)
    q, cache, _, *lengths = batch.tensors
    rope = {"q_rest": q[..., rank:], "k_rest": cache[..., rank:]}
    out = ops.paged_attention(
        q[..., :rank], cache[..., :rank], None, *lengths, **batch.bounds, scale=0.06, **rope
    )
    expected = reference.paged_attention(q, cache, cache[..., :rank], *lengths, scale=0.06)
    assert_attention_close(out, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "requests",
    [
        pytest.param([(1, 1), (1, 17), (0, 0), (1, 300)], id="decode"),
        pytest.param([(3, 3), (3, 200)], id="drafts"),
        pytest.param([(1, 70), (11, 90)], id="mixed"),
    ],
)
def test_absorbed_mla_reads_latents_as_keys_and_values(either_tiles, requests, dtype):
    check_absorbed(requests, 16, 512, 64, dtype=dtype)


@pytest.mark.parametrize(("heads", "rank", "rope_size"), [(128, 512, 64), (5, 96, 24)])
def test_other_sizes(heads, rank, rope_size):
    check_absorbed([(2, 150), (2, 33)], heads, rank, rope_size, block_size=48)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 128])
def test_real_sizes(heads):
    check_absorbed([(1, 8192)] + [(1, 50 * n + 1) for n in range(40)], heads, 512, 64)


def test_without_causality_every_query_sees_every_key(either_tiles):
    check_attention(batch_of([(40, 7), (1, 150), (70, 201), (3, 0)]), causal=False)


def test_calls_over_chunks_of_the_keys_are_merged_by_their_lse(either_tiles):
    """The first request has no keys in the first chunk, and `out` starts as NaN."""
    sizes = {"head_size": 192, "value_size": 128, "dtype": torch.float32}
    batch = batch_of([(20, 60), (40, 300), (1, 290)], **sizes)
    q, k, v, table, starts, seq_lens = batch.tensors
    log_sums = torch.full(q.shape[:2], -torch.inf, device=DEVICE)
    options = {**batch.bounds, "scale": 0.1, "log_sums": log_sums, "out": q.new_empty(61, 4, 128)}
    early, late = ints([0, 160, 160]), torch.cat([table[:1, :-10], table[1:, 10:]])
    ops.paged_attention(q, k, v, table, starts, early, causal=False, **options)
    out = ops.paged_attention(q, k, v, late, starts, seq_lens - early, **options)
    assert_attention_close(out, reference.paged_attention(*batch.tensors, scale=0.1))

    keys = k[table[2].long()].flatten(0, 1)[:290].repeat_interleave(2, 1).double()
    torch.testing.assert_close(
        log_sums[60].double(), (0.1 * (keys * q[60]).sum(2)).logsumexp(0), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rank", "rope_size", "neox"), [(512, 64, False), (96, 24, True)])
def test_the_cache_write_norms_rotates_and_skips_padding(dtype, rank, rope_size, neox):
    q, weight = randn(4, 5, 32 + rope_size, dtype=dtype), randn(rank, dtype=dtype)
    latent = randn(4, 16 + rank + rope_size, dtype=dtype)[:, 16:]
    cache = far_apart(3, 16, rank + rope_size, dtype=dtype)
    positions, slots = ints([9, 0, 3, 30]), ints([47, -1, 5, 16])
    table = make_cos_sin_cache(31, rope_size, DEVICE)

    expected_q, expected_cache = q.double().clone(), cache.double().flatten(0, 1)
    expected_q[..., 32:] = reference.rotate(positions, q[..., 32:], table, neox=neox)
    k_rope = reference.rotate(positions, latent[:, None, rank:], table, neox=neox)[:, 0]
    rows = torch.cat([reference.rms_norm(latent[:, :rank], weight, 0.1), k_rope], 1)
    expected_cache[slots[slots >= 0]] = rows[slots >= 0]
    ops.write_latent_cache(
        positions, q[..., 32:], latent, weight, table, cache, slots, eps=0.1, neox=neox
    )
    assert_rounded(q, expected_q)
    assert_rounded(cache.flatten(0, 1), expected_cache)


@pytest.mark.parametrize(
    ("options", "name"),
    [({"causal": False, "window": 9}, "window"), ({"q_rest": randn(1, 4, 16)}, "k_rest")],
)
def test_a_wrong_argument_is_named(options, name):
    with pytest.raises(ValueError, match=f"^{name}"):
        check_attention(batch_of([(1, 20)]), **options)
