"""This plugin against real releases, and its recorded baseline."""

import itertools
import shutil
import subprocess
import sys

import pytest

from vllm_plugin.host.releases import SUPPORTED
from vllm_plugin.upstream import check, check_installed, plugins, snapshot, sources

STALE = "the recorded baseline is stale: run `python -m vllm_plugin.upstream.snapshot`"


def test_the_plugin_is_all_four_folders_and_nothing_else():
    modules = plugins.own().modules
    assert {"vllm_plugin.platform", "vllm_plugin.worker.model_runner"} <= modules.keys()
    assert {"vllm_plugin.attention.backend", "vllm_plugin.ops.norm"} <= modules.keys()
    assert not any("tests" in name or "benchmarks" in name for name in modules)


def test_the_installed_vllm_shows_no_break_and_is_not_imported():
    code = """
import sys
from vllm_plugin.upstream import check_installed
print([str(f) for f in check_installed() if f.is_break], {"vllm", "torch"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[] set()\n"


def test_the_recorded_baseline_is_current_for_the_installed_release():
    host = sources.installed()
    assert tuple(snapshot.load()) == SUPPORTED, STALE
    release, facts = snapshot.baseline_for(host.version)
    if not host.version.startswith(release):
        pytest.skip(f"{host} is not a supported release")
    assert check.survey(plugins.own(), host).facts == facts, STALE


def test_a_newer_vllm_that_renames_a_hook_of_ours_is_a_break(tmp_path, monkeypatch):
    package = tmp_path / "vllm"
    heavy = shutil.ignore_patterns("*.so", "*.json", "__pycache__", "third_party")
    shutil.copytree(sources.installed().package, package, ignore=heavy)
    interface = package / "platforms/interface.py"
    interface.write_text(interface.read_text().replace("import_ir_kernels", "load_ir_kernels"))
    monkeypatch.setattr(sources, "installed", lambda: sources.Host(package, "99.0.0"))
    lines = [str(finding) for finding in check_installed() if finding.is_break]
    [line] = [line for line in lines if "import_ir_kernels` no longer overrides" in line]
    assert line.startswith("vllm_plugin/platform.py:")
    assert "`load_ir_kernels`" in line


@pytest.mark.slow
@pytest.mark.parametrize("release", SUPPORTED)
def test_each_supported_release_shows_no_break_and_matches_its_record(release):
    with sources.open_host(release) as host:
        survey = check.survey(plugins.own(), host)
    assert survey.facts == snapshot.load()[release], STALE
    assert [str(f) for f in survey.findings(survey.facts) if f.is_break] == []


@pytest.mark.slow
@pytest.mark.parametrize(("older", "newer"), list(itertools.pairwise(SUPPORTED)))
def test_each_supported_release_would_have_started_while_it_was_untested(run, older, newer):
    result = run(newer, "--baseline", older)
    assert result.status == 0, result.out
