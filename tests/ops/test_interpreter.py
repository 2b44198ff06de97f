import pytest

from tests.support import run_python

pytestmark = pytest.mark.interpreter


def faults(mode):
    return run_python("-m", "tests.ops.interpreter_probes", mode).stdout.split()


def test_triton_still_needs_each_repair():
    for_our_kernels = ["bf16_sum", "bf16_rounding", "scalar_mask", "loop_variable", "late_switch"]
    assert faults("plain") == [*for_our_kernels, "alias", "autotuning", "grid", "libdevice"]


def test_importing_the_ops_repairs_them_all():
    assert faults("repaired") == []


def test_every_op_is_right_without_cuda_and_with_the_interpreter_switched_on_after_their_import():
    code = """
import tests.ops.without_cuda
import os, pytest, torch
from vllm_plugin import ops
from vllm_plugin.conformance.kernels import check_op
from vllm_plugin.ops.runtime import replaceable_ops
with pytest.raises(ValueError, match="x is on cpu"):
    ops.silu_and_mul(torch.ones(1, 2))
os.environ["TRITON_INTERPRET"] = "1"
for name in replaceable_ops():
    check_op(name, torch.device("cpu"), torch.bfloat16)
    print(name)"""
    assert "paged_attention" in run_python("-c", code).stdout
