"""Any op can be switched to torch, beside the others on Triton or with all of them."""

import functools
import inspect

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from tests.ops import test_delta_net, test_edges, test_rules, test_sampling
from tests.ops.helpers import DTYPES, with_kernels
from tests.support import DEVICE
from vllm_plugin import ops
from vllm_plugin.conformance.copies import tensors_in
from vllm_plugin.conformance.kernels import check_op
from vllm_plugin.ops import runtime
from vllm_plugin.ops.matmul.samples import SAMPLES, make_weight
from vllm_plugin.ops.reference import TORCH_OPS

OPS = runtime.replaceable_ops()


def test_every_op_is_exported_and_has_a_torch_version_with_its_signature():
    assert TORCH_OPS.keys() == OPS.keys() <= set(ops.__all__)
    for name, op in OPS.items():
        assert inspect.signature(TORCH_OPS[name]) == inspect.signature(op), name


class WithoutFloat64(TorchDispatchMode):
    """Only a number that NumPy has made on the host may be float64, until it is converted."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is not torch.ops.aten.lift_fresh.default:
            assert all(each.dtype != torch.float64 for each in tensors_in(result)), function
        return result


def on_a_bare_device(op):
    @functools.wraps(op)
    def run(*args, **kwargs):
        with WithoutFloat64(), torch.device("meta"):  # where a tensor without a device ends up
            return op(*args, **kwargs)

    return run


@pytest.fixture
def all_on_torch(monkeypatch):
    for kind in triton.JITFunction, InterpretedFunction:
        monkeypatch.setattr(kind, "run", lambda kernel, *_, **__: pytest.fail(f"{kernel} ran"))
    with with_kernels({name: on_a_bare_device(op) for name, op in TORCH_OPS.items()}):
        yield


@pytest.mark.parametrize(
    "dtype", [DTYPES[0], pytest.param(DTYPES[1], marks=pytest.mark.slow), DTYPES[2]]
)
@pytest.mark.parametrize("op", OPS)
def test_it_conforms_without_triton_or_float64(all_on_torch, op, dtype):
    check_op(op, torch.device(DEVICE), dtype)


@pytest.mark.parametrize(
    ("on_torch", "op"),
    [
        ("plan_attention", "plan_attention"),
        ("paged_attention", "plan_attention"),
        ("plan_delta_net", "plan_delta_net"),
        ("gated_delta_net", "plan_delta_net"),
        ("linear", "lora_linear"),
        ("quantise_activations", "quantised_linear"),
        pytest.param("plan_attention", "paged_attention", marks=pytest.mark.slow),
    ],
)
def test_ops_that_work_together_may_be_one_on_torch_and_one_on_triton(on_torch, op):
    with with_kernels({on_torch: TORCH_OPS[on_torch]}):
        check_op(op, torch.device(DEVICE), torch.bfloat16)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_format_dequantises_to_the_values_that_it_was_made_from(name):
    weight, values = make_weight(name, (2, 140, 288), torch.bfloat16, DEVICE)
    assert torch.equal(weight.format.values(weight), values)
    assert torch.equal(weight.format.values(weight.of_expert(1)), values[1])


@pytest.mark.usefixtures("all_on_torch")
class TestTheKernelsEdgeCases:
    """The kernels' own tests of odd inputs, run on torch."""

    @pytest.fixture
    def either_tiles(self):
        """Choose no tiles, which would put the kernels back."""

    @pytest.fixture
    def small_chunks(self):
        """Likewise."""


NOT_ON_TORCH = "wrong_argument", "32_bits", "distribution", "other_tiles", "real_sizes"
for module in test_edges, test_sampling, test_rules, test_delta_net:
    for name, test in vars(module).items():
        if name.startswith("test_") and not any(word in name for word in NOT_ON_TORCH):
            setattr(TestTheKernelsEdgeCases, name, staticmethod(test))
