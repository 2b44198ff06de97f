"""Only an unsupported Triton leaves the Gluon kernels' work to the portable ones."""

import json

import pytest

from tests.support import run_python


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")  # where nothing is built already
    done = run_python("-m", "tests.ops.offline_gluon_faults", TRITON_CACHE_DIR=cache)
    return json.loads(done.stdout)


@pytest.mark.parametrize("version", ["3.6.0", "3.8.0", "3.8.1+git1a2b", "3.9.0"])
def test_a_supported_triton_takes_the_gluon_kernels_without_a_warning(outcomes, version):
    launched = [
        "hopper_attention_kernel",
        "quantised_small_m_kernel",
        "persistent_matmul_kernel",
    ]
    assert outcomes[version] == {"launched": launched, "warnings": []}


@pytest.mark.parametrize("version", ["3.5.1", "3.10.0", "3.60.0", "4.0.0"])
def test_another_triton_warns_once_and_takes_the_portable_kernels(outcomes, version):
    launched = ["attention_kernel", "quantised_matmul_kernel", "quantised_matmul_kernel"]
    assert outcomes[version]["launched"] == launched
    (warning,) = outcomes[version]["warnings"]
    assert f"do not support Triton {version}" in warning


@pytest.mark.parametrize(
    "fault", ["OutOfResources", "PTXASError", "RuntimeError", "OSError", "OutOfMemoryError"]
)
def test_a_failure_is_raised_by_every_launch_and_by_precompiling_and_tuning(outcomes, fault):
    callers = ["attention", "small M", "persistent", "precompile", "sweep"]
    assert outcomes[fault] == {caller: [fault, fault] for caller in callers}


def test_a_kernel_that_does_not_compile_is_an_error(outcomes):
    assert outcomes["broken Gluon"] == ["CompilationError"] * 2


def test_a_kernel_that_fails_only_on_a_thread_is_compiled_again(outcomes):
    assert outcomes["compiled on the second try"] == 3
