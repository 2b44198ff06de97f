import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.helpers import DTYPES, far_apart, randn
from vllm_plugin import ops
from vllm_plugin.ops import reference
from vllm_plugin.ops.samples import assert_rounded


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(80,), (5, 576), (3, 4096), (2, 3, 128), (2, 2, 3, 7168)])
@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_rms_norm_equals_the_reference(shape, dtype, offset):
    x, weight = randn(*shape, dtype=dtype), randn(shape[-1], dtype=dtype)
    out = ops.rms_norm(x, weight, 1e-2, weight_offset=offset)
    assert out.dtype == dtype
    assert_rounded(out, reference.rms_norm(x, weight, 1e-2, weight_offset=offset))


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=8)
@given(st.integers(0, 70), st.sampled_from([96, 2560]))
def test_add_rms_norm_gives_the_norm_and_the_sum(dtype, rows, width):
    x, residual = randn(rows, width, dtype=dtype), randn(rows, width, dtype=dtype)
    weight, exact_sum = randn(width, dtype=dtype), x.double() + residual.double()
    out, residual_out = ops.add_rms_norm(x, residual, weight, 1e-6)
    assert_rounded(residual_out, exact_sum)
    assert_rounded(out, reference.rms_norm(exact_sum, weight, 1e-6))
    assert torch.equal(x.double() + residual.double(), exact_sum)


@pytest.mark.parametrize("weight_dtype", [None, torch.float32])
def test_the_weight_may_be_absent_or_wider(weight_dtype):
    x, weight = randn(3, 96), weight_dtype and randn(96, dtype=weight_dtype)
    assert_rounded(ops.rms_norm(x, weight, 1e-6), reference.rms_norm(x, weight, 1e-6))


def test_fp16_values_whose_squares_overflow():
    x = (40_000 + 1000 * randn(2, 512).float()).half()
    assert_rounded(ops.rms_norm(x, None, 1e-6), reference.rms_norm(x, None, 1e-6))


def test_a_row_of_zeros_stays_zero():
    assert not ops.rms_norm(0 * randn(2, 64), randn(64), 1e-6).any()


def test_heads_sliced_from_one_projection():
    q, residual, weight = randn(5, 12, 64)[:, 2:6], randn(5, 9, 80)[:, :4, :64], randn(64)
    assert_rounded(ops.rms_norm(q, weight, 1e-6), reference.rms_norm(q, weight, 1e-6))
    out, _ = ops.add_rms_norm(q, residual, weight, 1e-6)
    assert_rounded(out, reference.rms_norm(q.double() + residual, weight, 1e-6))


def test_row_offsets_that_pass_32_bits():
    x = far_apart(3, 256)
    out, _ = ops.add_rms_norm(x, x, None, 1e-6)
    assert_rounded(out, reference.rms_norm(2 * x, None, 1e-6))


def test_a_row_is_the_same_alone_and_beside_nan():
    x, weight = randn(9, 128), randn(128)
    x[1:] = torch.nan
    assert torch.equal(ops.rms_norm(x, weight, 1e-6)[:1], ops.rms_norm(x[:1], weight, 1e-6))


def test_a_wrong_argument_is_named():
    x = randn(2, 64)
    with pytest.raises(ValueError, match=r"^weight must have shape \[64\]"):
        ops.rms_norm(x, randn(32), 1e-6)
    with pytest.raises(ValueError, match=r"^x must have dtype"):
        ops.rms_norm(x.int(), None, 1e-6)
    with pytest.raises(ValueError, match=r"^residual must be on"):
        ops.add_rms_norm(x, x.to("meta"), None, 1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_rms_norm_into_adds_to_a_view_and_leaves_its_neighbours(dtype):
    x, weight, wide = (randn(*size, dtype=dtype) for size in ((5, 96), (96,), (5, 200)))
    expected = wide.double().clone()
    expected[:, 8:104] += reference.rms_norm(x, weight, 1e-2, weight_offset=1.0)
    ops.rms_norm_into(wide[:, 8:104], x, weight, 1e-2, weight_offset=1.0)
    assert_rounded(wide, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1.0, 8000.0])
def test_layer_norm_equals_the_reference_far_from_a_mean_of_zero(dtype, size):
    x = size * (randn(5, 600, dtype=dtype)[:, :576] + 3)
    arguments = x, randn(576, dtype=dtype), randn(576, dtype=dtype), 1e-2
    assert_rounded(ops.layer_norm(*arguments), reference.layer_norm(*arguments))
