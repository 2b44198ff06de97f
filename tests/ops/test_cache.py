import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.helpers import DTYPES, far_apart, ints, randn
from tests.support import DEVICE
from vllm_plugin import ops


def check_write(slots, *, block_size=16, sizes=(64, 64), dtype=torch.bfloat16, **scales):
    cache = randn(3, 3, block_size, sum(sizes), dtype=dtype).transpose(1, 2)  # heads outermost
    projection = randn(len(slots), 5, sum(sizes), dtype=dtype)
    expected = cache.clone()
    for token, slot in enumerate(slots):
        if slot >= 0:
            expected[slot // block_size, slot % block_size] = projection[token, 1:4]
    k, v = projection[:, 1:4].split(sizes, dim=2)
    ops.write_kv_cache(k, v, *cache.split(sizes, dim=3), ints(slots, torch.int64), **scales)
    assert torch.equal(cache, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=10)
@given(st.lists(st.integers(-9, 47), unique=True))
def test_writes_the_named_slots_and_nothing_else(dtype, slots):
    check_write([max(slot, -1) for slot in slots], dtype=dtype)


def test_padding_slots_are_skipped():
    check_write([5, -1, -1])


@pytest.mark.parametrize(("block_size", "sizes"), [(544, (80, 80)), (48, (192, 128))])
def test_sizes_that_are_no_power_of_two(block_size, sizes):
    check_write(
        [0, block_size - 1, block_size, 3 * block_size - 1], block_size=block_size, sizes=sizes
    )


def test_an_unquantised_cache_ignores_scales():
    check_write([3, 20], k_scale=0.5, v_scale=0.06)


@pytest.mark.parametrize("fused", [False, True])
def test_offsets_that_pass_32_bits(fused):
    cache = torch.empty((65_537, 16, 8, 256), dtype=torch.bfloat16, device=DEVICE)
    k, v = far_apart(3, 8, 256).split(128, dim=2)
    blocks = [0, 65_535, 65_536]
    slots = ints([16 * block + 15 for block in blocks])
    if fused:
        no_rotation = torch.tensor([[1.0] * 64 + [0.0] * 64], device=DEVICE)
        q = randn(3, 8, 128)
        ops.norm_rotate_and_cache(ints([0] * 3), q, k, v, no_rotation, *cache.split(128, 3), slots)
    else:
        ops.write_kv_cache(k, v, *cache.split(128, 3), slots)
    assert torch.equal(cache[blocks, 15], torch.cat([k, v], dim=2))


def test_a_wrong_argument_is_named():
    k, cache = randn(2, 2, 64), randn(1, 16, 2, 64)
    with pytest.raises(ValueError, match=r"^slot_mapping must have shape \[2\]"):
        ops.write_kv_cache(k, k, cache, cache, ints([1]))
    with pytest.raises(ValueError, match=r"^v must have dtype"):
        ops.write_kv_cache(k, k.half(), cache, cache, ints([1, 2]))
    with pytest.raises(ValueError, match=r"^k_cache has blocks of 8 tokens"):
        ops.write_kv_cache(k, k, cache[:, :8], cache[:, :8], ints([1, 2]))
