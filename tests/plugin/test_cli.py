import re

import pytest

from tests.support import run_python, with_path

WRONG_TARGET = """
from vllm_plugin.targets import hookimpl
@hookimpl
def target_base(): return "auto"
@hookimpl
def target_kernels(): return {"rms_norm": lambda x, *args, **options: x}
"""


def vllm_plugin(*arguments, **variables):
    done = run_python("-m", "vllm_plugin.cli", *arguments, check=False, **variables)
    return done.returncode, done.stdout + done.stderr


def failures(output):
    return dict(re.findall(r"^FAIL  (.{16})(.*)", output, re.M))


@pytest.fixture
def wrong_target(install_package):
    folder = install_package("vllm_plugin.targets", "wrong", WRONG_TARGET)
    return {"PYTHONPATH": with_path(folder), "VLLM_TRITON_TARGET": "wrong"}


def test_conformance_fails_the_wrong_kernel_and_passes_the_rest(wrong_target):
    status, output = vllm_plugin("conformance", **wrong_target)
    assert status == 1
    callers = ["linear", "quantised_linear", "lora_linear"]
    assert re.findall(r"^FAIL  (\w+)", output, re.M) == ["rms_norm", *callers] * 3
    assert "90 passed, 12 failed" in output


def test_conformance_needs_a_target():
    assert vllm_plugin("conformance", VLLM_TRITON_TARGET="off") == (
        2,
        "vllm-plugin: The plugin is switched off. Unset VLLM_TRITON_TARGET.\n",
    )


def test_doctor_passes_a_healthy_install():
    status, output = vllm_plugin("doctor")
    assert status == 0, output
    assert len(re.findall("^ok ", output, re.M)) == 9
    assert "rms_norm is right" in output


def test_doctor_does_not_blame_vllm_for_a_missing_dependency(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['griffe'] = None")
    _, output = vllm_plugin("doctor", PYTHONPATH=with_path(tmp_path))
    (text,) = failures(output).values()
    assert "griffe" in text
    assert "Install the plugin again with its dependencies" in text


def test_doctor_gives_a_fix_for_each_failure(wrong_target, install_package, tmp_path):
    install_package("vllm.platform_plugins", "npu", "def find(): return 'a.B'", ":find")
    (tmp_path / "file").touch()
    source = WRONG_TARGET.replace('"auto"', '"interpreter"')
    (tmp_path / "vendor_wrong.py").write_text(source)
    status, output = vllm_plugin("doctor", **wrong_target, TRITON_CACHE_DIR=tmp_path / "file/cache")
    assert status == 1
    found = {name.strip(): text for name, text in failures(output).items()}
    assert found.keys() == {"cache folders", "other plugins", "kernel launch"}
    assert "point TRITON_CACHE_DIR at another folder" in found["cache folders"]
    assert "npu is active too. Uninstall it" in found["other plugins"]
    assert "vllm-plugin conformance" in found["kernel launch"]
