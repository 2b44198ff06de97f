import pytest

from tests.support import run_python

pytestmark = pytest.mark.interpreter


def faults(mode):
    return run_python("-m", "tests.ops.interpreter_probes", mode).stdout.split()


def test_triton_still_needs_each_repair():
    for_our_kernels = ["bf16_sum", "bf16_rounding", "scalar_mask", "loop_variable", "late_switch"]
    assert faults("plain") == [*for_our_kernels, "alias", "autotuning", "grid"]


def test_importing_the_ops_repairs_them_all():
    assert faults("repaired") == []
