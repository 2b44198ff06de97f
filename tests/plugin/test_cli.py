import json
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


def test_conformance_names_the_wrong_kernel_under_an_op_that_calls_it(wrong_target):
    status, output = vllm_plugin("conformance", "linear*(float16)", "gelu", **wrong_target)
    assert status == 1
    failed = re.findall(r"^FAIL  (.*?) \(float16\), because of rms_norm:", output, re.M)
    assert failed == ["linear", "linear, unrounded"]
    assert "6 passed, 2 failed, 0 skipped\nThe first op whose kernel fails is rms_norm." in output


def conformance_as_json(*arguments, **variables):
    command = "-m", "vllm_plugin.cli", "conformance", "--format", "json", *arguments
    done = run_python(*command, check=False, **variables)
    return done.returncode, json.loads(done.stdout)


def test_conformance_writes_nothing_but_json_to_stdout(wrong_target):
    status, report = conformance_as_json("rms_norm", "accept_drafts", **wrong_target)
    assert (status, report["passed"], report["failed"]) == (1, 1, 3)
    assert (report["first_failing_op"], report["replaced_ops"]) == ("rms_norm", ["rms_norm"])
    assert report["results"][0]["name"] == "rms_norm (bfloat16)"
    assert report["results"][0]["reason"].startswith("result is wrong")


def test_conformance_refuses_a_name_that_would_check_nothing():
    status, output = vllm_plugin("conformance", "rms_norm", "model", "--skip-models")
    assert status == 2
    assert "No check is named 'model'" in output


@pytest.mark.slow
def test_conformance_passes_the_built_in_target_and_ends_with_the_models():
    status, report = conformance_as_json()
    assert (status, report["failed"], report["first_failing_op"]) == (0, 0, None)
    last = [(each["name"], each["status"]) for each in report["results"][-3:]]
    assert last == [(f"model, {kind}", "passed") for kind in ("dense", "MoE", "hybrid")]


@pytest.mark.slow
def test_conformance_fails_a_model_that_is_served_wrongly(install_package):
    source = WRONG_TARGET.replace('"rms_norm"', '"sample"').replace(": x}", ": x.argmin(1)}")
    folder = install_package("vllm_plugin.targets", "wrong", source)
    variables = {"PYTHONPATH": with_path(folder), "VLLM_TRITON_TARGET": "wrong"}
    status, output = vllm_plugin("conformance", "model, dense", **variables)
    assert status == 1
    assert "FAIL  model, dense: after a prompt of 150, the engine gave" in output


def test_conformance_needs_a_target():
    assert vllm_plugin("conformance", VLLM_TRITON_TARGET="off") == (
        2,
        "vllm-plugin: The plugin is switched off. Unset VLLM_TRITON_TARGET.\n",
    )


def test_doctor_passes_a_healthy_install():
    status, output = vllm_plugin("doctor")
    assert status == 0, output
    assert len(re.findall("^ok ", output, re.M)) == 10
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
