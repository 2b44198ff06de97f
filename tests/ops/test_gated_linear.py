from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.ops.helpers import DTYPES, randn
from tests.ops.test_linear import GEMV, SMALL_M, weights, with_tile
from tests.support import DEVICE
from vllm_plugin import ops
from vllm_plugin.ops import reference, runtime
from vllm_plugin.ops.matmul import gated_input
from vllm_plugin.ops.samples import assert_matmul_close


def among_nan(values):
    """The same values, as a view whose rows have NaN on both sides."""
    wide = values.new_full((len(values), values.shape[1] + 48), torch.nan)
    return wide[:, 16:-32].copy_(values)


def is_one_kernel(rows, n, k, dtype=torch.bfloat16, activation="gelu_tanh"):
    """Check the op against float64, and tell whether it did without `gate_and_mul`."""
    gate, x = (among_nan(3 * randn(rows, k, dtype=dtype)) for _ in range(2))
    weight = among_nan(weights(n, k, dtype))
    expected = reference.linear(reference.gate_and_mul(gate, x, activation), weight)
    with mock.patch.object(gated_input, "gate_and_mul", wraps=ops.gate_and_mul) as separate:
        out = ops.gated_linear(gate, x, weight, activation)
    assert out.dtype == dtype
    assert_matmul_close(out, expected, gated=True)
    return not separate.called


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("n", "k", "activation"), [(64, 256, "gelu_tanh"), (13, 72, "silu"), (9, 1, "gelu")]
)
def test_one_short_row_takes_one_kernel(n, k, activation, dtype):
    with with_tile(GEMV):
        assert is_one_kernel(1, n, k, dtype, activation)


@pytest.mark.parametrize(
    ("tile", "rows", "k"), [(GEMV, 1, 257), (SMALL_M, 2, 256), (None, 1, 256), (SMALL_M, 70, 64)]
)
def test_any_other_input_is_gated_first(tile, rows, k):
    with with_tile(tile):
        assert not is_one_kernel(rows, 24, k)


@pytest.mark.parametrize("name", ["linear", "gate_and_mul"])
def test_a_targets_own_op_is_called(name):
    own = mock.Mock(wraps=reference.TORCH_OPS[name])
    with with_tile(GEMV):
        tiled = runtime.runtime_for("x", torch.empty(0, device=DEVICE))
        with runtime.using(replace(tiled, kernels={name: own})):
            assert not is_one_kernel(1, 24, 64)
    own.assert_called_once()


def test_an_unknown_activation_is_named():
    x = randn(1, 8)
    with pytest.raises(ValueError, match="not 'relu'"):
        ops.gated_linear(x, x, x, "relu")
