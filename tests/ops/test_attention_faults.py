"""Kinds of fault that serving kernels have shipped with. Unowned memory holds NaN in every test."""

import pytest
import torch

from tests.ops.helpers import batch_of, check_attention, far_apart, ints, randn
from tests.support import DEVICE
from vllm_plugin import ops


def attend(batch, **options):
    return ops.paged_attention(*batch.tensors, **batch.bounds, scale=batch.scale, **options)


def test_block_ids_whose_offsets_pass_32_bits():
    batch = batch_of([(1, 30), (20, 32)], heads=8, kv_heads=8, head_size=128)
    small = attend(batch)
    cache = torch.empty((65_540, 16, 8, 256), dtype=torch.bfloat16, device=DEVICE)
    cache[65_534:65_539] = torch.cat([batch.k_cache, batch.v_cache], dim=3)
    batch.k_cache, batch.v_cache = cache[..., :128], cache[..., 128:]
    batch.block_table += 65_534
    assert torch.equal(check_attention(batch), small)


def test_token_offsets_that_pass_32_bits(splitting):
    batch = batch_of([(1, 9), (2, 200)])
    batch.q = far_apart(3, 4, 64)
    check_attention(batch, out=far_apart(3, 4, 64))


@pytest.mark.parametrize("requests", [[(1, 17), (0, 0), (1, 0)], [(30, 30), (0, 0), (20, 0)]])
def test_padding_rows_and_empty_sequences_give_zeros(requests, either_tiles):
    out = check_attention(batch_of(requests, padding_tokens=11))
    assert not out[requests[0][0] :].any()


def test_splits_without_a_visible_key_merge_to_no_nan(splitting):
    """The first tile of a fresh prompt sees too few keys for all of its splits."""
    batch = batch_of([(100, 100)], heads=1, kv_heads=1)
    plan = ops.plan_attention(*batch.tensors[4:], batch.shape(), num_tokens=100, **batch.bounds)
    work_tiles = plan.passes[0].buffers.work_tiles
    key_start, key_end = work_tiles[1 : 1 + work_tiles[0, 0], 6:].T
    assert (key_start >= key_end).any()
    check_attention(batch, plan=plan)


def test_a_row_whose_splits_are_all_empty_is_zero(splitting):
    batch = batch_of([(110, 100)], heads=1, kv_heads=1)  # ten queries lie before position 0
    out = attend(batch)
    assert not out[:10].any()
    assert out[10:].isfinite().all()


@pytest.mark.parametrize("query_len", [1, 40])
def test_the_window_ends_on_the_exact_key(query_len):
    """With 5,000 tokens and a window of 4,096, the last query sees keys 904 to 4,999."""
    batch = batch_of([(query_len, 5000)], heads=1, kv_heads=1, dtype=torch.float32)
    batch.q.zero_()
    batch.v_cache.zero_()
    for channel, key in enumerate([903, 904, 4999]):
        batch.v_cache[batch.block_table[0, key // 16], key % 16, 0, channel] = 4096
    assert attend(batch, window=4096)[-1, 0, :3].tolist() == pytest.approx([0, 1, 1], abs=1e-5)


def test_blocks_behind_the_window_may_be_freed(either_tiles):
    batch = batch_of([(1, 300), (30, 329)])
    batch.block_table[:, :12] = 0  # both first queries see keys from 200 on
    batch.k_cache[batch.block_table[:, 12], :8] = torch.nan
    batch.v_cache[batch.block_table[:, 12], :8] = torch.nan
    check_attention(batch, window=100)


@pytest.mark.parametrize("options", [{}, {"softcap": 30.0}, {"sinks": -1e4}])
def test_huge_logits_do_not_overflow(options, either_tiles):
    batch = batch_of([(1, 200), (20, 90)], dtype=torch.float16)
    # Whole numbers keep the logits exact, so the reference picks the same winners.
    batch.q.copy_((batch.q * 100).round())
    batch.k_cache.copy_((batch.k_cache * 100).round())
    if "sinks" in options:
        options = {"sinks": torch.full((4,), options["sinks"], device=DEVICE)}
    check_attention(batch, **options)


def test_an_unquantised_cache_ignores_scales():
    check_attention(batch_of([(1, 40), (20, 20)]), k_scale=0.5, v_scale=0.06)


def test_strided_views_are_read_and_written_in_place(either_tiles):
    batch = batch_of([(1, 140), (20, 90)])
    batch.q = randn(21, 8, 64)[:, 2:6]
    batch.k_cache = batch.k_cache.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3)
    batch.block_table = torch.cat([batch.block_table] * 2, dim=1)[:, : batch.block_table.shape[1]]
    surroundings = torch.full((23, 6, 96), 7.0, dtype=torch.bfloat16, device=DEVICE)
    out = surroundings[1:22, 1:5, 16:80]
    assert check_attention(batch, out=out) is out
    out.fill_(7.0)
    assert (surroundings == 7.0).all()


def test_a_request_of_nan_spoils_no_neighbour(either_tiles):
    batch = batch_of([(1, 140), (1, 140), (20, 90), (20, 90)])
    clean = attend(batch)
    batch.q[1], batch.q[22:] = torch.nan, torch.nan
    batch.v_cache[batch.block_table[[1, 3], 0]] = torch.nan
    spoilt = attend(batch)
    assert torch.equal(spoilt[0], clean[0])
    assert torch.equal(spoilt[2:22], clean[2:22])


def test_layers_of_different_head_size_each_have_scratch(splitting):
    batches = [batch_of([(1, 200)], head_size=size) for size in (256, 512)]
    plans = [
        ops.plan_attention(*b.tensors[4:], b.shape(), num_tokens=1, **b.bounds) for b in batches
    ]
    for batch, plan in zip(batches, plans, strict=True):
        check_attention(batch, plan=plan)
    with pytest.raises(ValueError, match="plan was made for"):
        attend(batches[1], plan=plans[0])


def test_bounds_that_are_too_small_still_give_the_answer(either_tiles):
    batch = batch_of([(1, 140), (40, 90)])
    batch.bounds = {"max_query_len": 1, "max_seq_len": 1}
    check_attention(batch)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("q", lambda q: q[0]),
        ("q", lambda q: q.double()),
        ("q", lambda q: q[:, :3]),
        ("q", lambda q: q.to("meta")),
        ("q", lambda q: q.transpose(1, 2).contiguous().transpose(1, 2)),
        ("k_cache", lambda cache: cache.half()),
        ("k_cache", lambda cache: cache[..., :32]),
        ("v_cache", lambda cache: cache[1:]),
        ("block_table", lambda table: table.long()),
        ("block_table", lambda table: table[1:]),
        ("query_start_loc", lambda starts: starts[1:]),
        ("seq_lens", lambda lens: lens.to("meta")),
    ],
)
def test_a_wrong_tensor_is_named(name, change):
    batch = batch_of([(1, 20), (2, 2)])
    setattr(batch, name, change(getattr(batch, name)))
    with pytest.raises(ValueError, match=rf"^{name} "):
        ops.paged_attention(*batch.tensors, **batch.bounds, scale=1.0)


@pytest.mark.parametrize(
    "option", ["window", "softcap", "scale", "sinks", "alibi_slopes", "out"]
)  # fmt: skip
def test_a_wrong_option_is_named(option):
    batch = batch_of([(1, 20)])
    value = 0 if option in ("window", "softcap", "scale") else ints([1, 2, 3])
    with pytest.raises(ValueError, match=rf"^{option} "):
        ops.paged_attention(*batch.tensors, **batch.bounds, **{"scale": 1.0, option: value})
