import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.helpers import DTYPES, far_apart, ints, randn
from tests.support import DEVICE
from vllm_plugin import ops
from vllm_plugin.ops import reference
from vllm_plugin.ops.samples import assert_rounded, make_cos_sin_cache

SIZES = [(128, 128), (80, 20), (96, 96), (256, 64)]  # head size, rotary_dim


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("neox", [True, False])
@pytest.mark.parametrize(("head_size", "rotary_dim"), SIZES)
def test_rotates_q_and_k_in_place_and_leaves_v(head_size, rotary_dim, neox, dtype):
    table = (1.3 * make_cos_sin_cache(100, rotary_dim, DEVICE)).to(dtype)  # scaled, as by YaRN
    positions = torch.randint(100, (19,), device=DEVICE)
    qkv = randn(19, 9, head_size, dtype=dtype)
    before = qkv.clone()
    ops.rotary_embedding(positions, qkv[:, :5], qkv[:, 5:7], table, neox=neox)
    assert_rounded(qkv[:, :7], reference.rotate(positions, before[:, :7], table, neox=neox))
    assert torch.equal(qkv[:, 7:], before[:, 7:])


def test_a_rotation_by_90_degrees():
    table = torch.tensor([[0.0, 0.0, 1.0, 1.0]], device=DEVICE)
    for neox, expected in (True, [-3, -4, 1, 2, 5]), (False, [-2, 1, -4, 3, 5]):
        q = torch.tensor([[[1.0, 2, 3, 4, 5]]], device=DEVICE)
        ops.rotary_embedding(ints([0]), q, None, table, neox=neox)
        assert q.flatten().tolist() == expected


def test_token_offsets_that_pass_32_bits():
    qk, table, positions = far_apart(3, 4, 64), make_cos_sin_cache(9, 64, DEVICE), ints([8, 1, 5])
    expected = reference.rotate(positions, qk, table)
    ops.rotary_embedding(positions, qk[:, :3], qk[:, 3:], table)
    assert_rounded(qk, expected)


@pytest.mark.parametrize(
    ("dtype", "neox", "normed"),
    [(torch.bfloat16, True, True), (torch.float16, False, True), (torch.float32, True, False)],
)
@pytest.mark.parametrize(("head_size", "rotary_dim"), SIZES)
@settings(max_examples=4)
@given(st.lists(st.integers(-6, 31), unique=True, min_size=1))
def test_fused_equals_norm_then_rope_then_cache_write(
    head_size, rotary_dim, dtype, neox, normed, slots
):
    slots = ints(slots, torch.int64).clamp(min=-1)
    table = make_cos_sin_cache(100, rotary_dim, DEVICE)
    positions = torch.randint(100, slots.shape, device=DEVICE)
    q, k, v = randn(len(slots), 9, head_size, dtype=dtype).split([5, 2, 2], dim=1)
    weights = [randn(head_size, dtype=dtype) if normed else None for _ in "qk"]
    expected = [
        reference.rotate(
            positions, reference.rms_norm(x, w, 0.1) if normed else x, table, neox=neox
        )
        for x, w in zip((q, k), weights, strict=True)
    ]
    cache = randn(2, 16, 2, 2 * head_size, dtype=dtype)
    expected_cache = cache.clone()

    ops.norm_rotate_and_cache(
        positions, q, k, v, table, *cache.chunk(2, dim=3), slots,
        q_weight=weights[0], k_weight=weights[1], eps=0.1, neox=neox,
    )  # fmt: skip
    assert_rounded(q, expected[0])
    assert_rounded(k, expected[1])
    expected_cache.flatten(0, 1)[slots[slots >= 0]] = torch.cat([k, v], dim=2)[slots >= 0]
    assert torch.equal(cache, expected_cache)


def test_a_wrong_argument_is_named():
    q, table = randn(2, 2, 64), make_cos_sin_cache(9, 64, DEVICE)
    with pytest.raises(ValueError, match=r"^positions must have shape \[2\]"):
        ops.rotary_embedding(ints([0]), q, q, table)
    with pytest.raises(ValueError, match=r"^k must have shape"):
        ops.rotary_embedding(ints([0, 1]), q, q[..., :32], table)
    with pytest.raises(ValueError, match=r"^cos_sin_cache must have an even width of at most 32"):
        ops.rotary_embedding(ints([0, 1]), q[..., :32], None, table)
