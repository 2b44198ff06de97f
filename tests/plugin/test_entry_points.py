"""What a fresh process does with the installed plugin."""

import pytest

from tests.support import DEVICE, run_python, with_path

SHOW_PLATFORM = "from vllm.platforms import current_platform as p; print(type(p).__name__)"
SERVE = ["-m", "vllm.entrypoints.cli.main", "serve", "no-model", "--host", "127.0.0.1"]


def last_line(text):
    return text.strip().splitlines()[-1]


@pytest.mark.parametrize("imports", ["vllm_plugin.ops, vllm", "vllm, vllm_plugin.ops"])
def test_the_import_order_does_not_matter(imports):
    script = f"import {imports}; {SHOW_PLATFORM}; print(type(p).__name__, p.device_type)"
    chosen = last_line(run_python("-c", script, VLLM_TRITON_TARGET=None).stdout)
    assert chosen == f"TritonPlatform {DEVICE}"


def test_the_ops_import_no_vllm():
    script = "import sys, vllm_plugin.ops; print('vllm' in sys.modules)"
    assert last_line(run_python("-c", script).stdout) == "False"


@pytest.mark.interpreter
def test_switched_off_the_plugin_changes_nothing():
    script = f"""
import os, sys, vllm.plugins
vllm.plugins.load_general_plugins()
{SHOW_PLATFORM}
print(sorted(name for name in sys.modules if name.startswith("vllm_plugin")))
print({{"TRITON_INTERPRET", "VLLM_USE_BREAKABLE_CUDAGRAPH"}} & set(os.environ))"""
    lines = run_python("-c", script, VLLM_TRITON_TARGET="off").stdout.splitlines()
    modules = "['vllm_plugin', 'vllm_plugin.entry_points', 'vllm_plugin.variables']"
    assert lines[-3:] == ["UnspecifiedPlatform", modules, "set()"]


def test_an_unknown_target_stops_vllm_serve_with_the_choices():
    done = run_python(*SERVE, check=False, VLLM_TRITON_TARGET="hoper")
    assert done.returncode != 0
    assert last_line(done.stderr).endswith(
        "VLLM_TRITON_TARGET is 'hoper', which names no installed target. "
        "Use one of: auto, rocm, cuda, interpreter, off."
    )


def test_a_broken_install_stops_vllm_serve_rather_than_falling_back(tmp_path):
    (tmp_path / "pluggy.py").write_text("raise ImportError('half installed')")
    done = run_python(*SERVE, check=False, PYTHONPATH=with_path(tmp_path))
    assert done.returncode != 0
    assert "failed to load: ImportError('half installed'). Reinstall" in last_line(done.stderr)
