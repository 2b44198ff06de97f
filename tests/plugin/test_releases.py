"""A vLLM outside the tested list."""

import importlib.util
import shutil
from pathlib import Path

import pytest

from tests.support import run_python, with_path
from vllm_plugin.errors import UnsupportedError
from vllm_plugin.host import releases

START = "from vllm.platforms import current_platform; current_platform.pre_register_and_update()"


@pytest.fixture
def installed(monkeypatch):
    def check(version):
        monkeypatch.setattr(releases, "version", lambda name: version)
        return releases.check_release.__wrapped__()

    return check


@pytest.mark.parametrize("version", [*releases.SUPPORTED, f"{releases.SUPPORTED[-1]}+cu130"])
def test_a_tested_release_draws_no_warning(installed, version):
    assert installed(version) is None


def test_an_older_release_is_refused(installed):
    with pytest.raises(UnsupportedError, match=r"needs vLLM 0\.33\.0 or later, and 0\.32\.0 is"):
        installed("0.32.0")


def test_a_newer_release_that_keeps_the_contract_draws_a_warning(installed):
    assert "has not been tested with vLLM 0.99.0" in installed("0.99.0")


def test_a_newer_release_that_breaks_the_contract_stops_with_the_list(tmp_path):
    source = Path(importlib.util.find_spec("vllm").origin).parent
    ignore = shutil.ignore_patterns("*.so", "__pycache__", "vllm-rs", "*.json", "*.h", "*.hpp")
    shutil.copytree(source, tmp_path / "vllm", ignore=ignore)
    backend = tmp_path / "vllm/v1/attention/backend.py"
    backend.write_text(backend.read_text().replace("block_table_tensor", "block_table_rows"))
    (tmp_path / "vllm-0.99.0.dist-info").mkdir()
    (tmp_path / "vllm-0.99.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.99.0\n")

    done = run_python("-c", START, check=False, PYTHONPATH=with_path(tmp_path))
    assert done.returncode != 0
    message = done.stderr[done.stderr.rindex("UnsupportedError") :]
    assert "has not been tested with vLLM 0.99.0, which changed" in message
    assert "host/batch.py:" in message
    assert "block_table_tensor" in message
