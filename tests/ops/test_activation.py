import pytest
import torch

from tests.ops.helpers import DTYPES, far_apart, randn
from tests.support import DEVICE
from vllm_plugin import ops
from vllm_plugin.ops import reference
from vllm_plugin.ops.samples import assert_rounded


@pytest.fixture(
    params=[("silu_and_mul", {}), ("gelu_and_mul", {}), ("gelu_and_mul", {"approximate": "tanh"})],
    ids=["silu", "gelu", "gelu_tanh"],
)
def check(request):
    name, options = request.param
    op, expected = getattr(ops, name), getattr(reference, name)
    return lambda x: assert_rounded(op(x, **options), expected(x, **options))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(0, 64), (14,), (7, 200), (2, 3, 2 * 1536)])
def test_equals_the_reference(check, shape, dtype):
    check(2 * randn(*shape, dtype=dtype))


def test_huge_gates_do_not_overflow(check):
    gates = torch.tensor([-1e30, -6e4, -100.0, 0.0, 100.0, 6e4, 1e30], device=DEVICE)
    check(torch.cat([gates, torch.ones_like(gates)]))


def test_a_view_of_a_wider_tensor(check):
    check(randn(5, 300)[:, 44:172])


def test_row_offsets_that_pass_32_bits(check):
    check(far_apart(3, 256))


def test_a_wrong_argument_is_named():
    with pytest.raises(ValueError, match=r"^x must have an even"):
        ops.silu_and_mul(randn(2, 7))
    with pytest.raises(ValueError, match=r"^approximate "):
        ops.gelu_and_mul(randn(2, 8), approximate="fast")
