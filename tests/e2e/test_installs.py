"""Packages as their users get them."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.e2e.seeded import TINY, assert_equal_in_fp32, build_model, complete, random_prompts
from tests.e2e.server import serve
from tests.support import ROOT, run_python, with_path
from vllm_plugin.compat.releases import SUPPORTED


def check_serves(folder, **options):
    model = build_model(folder / "model", "qwen3", **TINY)
    engine = ["--dtype", "float32", "--skip-tokenizer-init", "--max-num-seqs", 4]
    with serve(model, *engine, **options) as server:
        assert_equal_in_fp32(model, complete(server, random_prompts([40, 9], 320), 4))
        return server.call("report"), server.log


def build_wheel(project, folder):
    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", folder / "dist", project)
    return next((folder / "dist").glob("*.whl"))


def test_a_vendors_target_serves_with_its_tiles_and_its_kernel(tmp_path):
    project = shutil.copytree(ROOT / "examples/example_target", tmp_path / "project")
    zipfile.ZipFile(build_wheel(project, tmp_path)).extractall(tmp_path / "site")
    variables = {"PYTHONPATH": with_path(tmp_path / "site"), "VLLM_TRITON_TARGET": "example"}
    report, log = check_serves(tmp_path, **variables)
    assert ": target example, " in log
    assert report["prefill_rows"] == 16
    assert "row_silu_kernel" in report["launches"]
    assert "activation_kernel" not in report["launches"]


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_serves(tmp_path, source):
    """Both start from the last commit."""
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
        requirement = build_wheel(tmp_path / "clone", tmp_path)
        tops = {name.split("/")[0] for name in zipfile.ZipFile(requirement).namelist()}
        assert {top for top in tops if not top.endswith(".dist-info")} == {"vllm_plugin"}
        shutil.rmtree(tmp_path / "clone")
    venv = tmp_path / "venv"
    run_python("-m", "uv", "venv", "--python", sys.executable, venv)
    run_python("-m", "uv", "pip", "install", "-p", venv, requirement)
    report, log = check_serves(tmp_path, python=venv / "bin/python")
    assert f"version {SUPPORTED[-1]}" in log
    assert report["ops"].startswith(str(venv))
    shutil.rmtree(venv)
