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


def test_every_op_is_right_when_the_interpreter_is_switched_on_after_their_import():
    code = """
import os, pytest, torch
from vllm_plugin import ops
from vllm_plugin.ops.conformance import Checks
with pytest.raises(ValueError, match="x is on cpu"):
    ops.silu_and_mul(torch.ones(1, 2))
os.environ["TRITON_INTERPRET"] = "1"
for name, check in Checks(torch.device("cpu"), torch.bfloat16).by_name().items():
    torch.manual_seed(0)
    check()
    print(name)"""
    assert "paged_attention" in run_python("-c", code).stdout
