"""This plugin against real releases, and its recorded baseline."""

import collections
import itertools
import re
import subprocess
import sys

import pytest

from tests.upstream.copies import add_statement, copy_vllm, rewrite
from tests.upstream.trees import vllm_files, write_tree
from vllm_plugin.compat.optimisations import (
    DRAFTING,
    FAST_STEP,
    PINNED_BLOCK_TABLES,
    PROMPT_GRAPHS,
    SAMPLER,
    VERIFICATION,
)
from vllm_plugin.compat.releases import SUPPORTED
from vllm_plugin.upstream import check, plugins, snapshot, sources

STALE = "the recorded baseline is stale: run `python -m vllm_plugin.upstream.snapshot`"


def test_the_plugin_is_all_four_folders_and_nothing_else():
    modules = plugins.own().modules
    assert {"vllm_plugin.platform", "vllm_plugin.worker.model_runner"} <= modules.keys()
    assert {"vllm_plugin.attention.backend", "vllm_plugin.ops.norm.kernels"} <= modules.keys()
    assert not any("tests" in name or "benchmarks" in name for name in modules)


def test_the_installed_vllm_shows_no_break_and_is_not_imported():
    code = """
import sys
from vllm_plugin.upstream import check_installed
print([str(f) for f in check_installed() if f.is_break], {"vllm", "torch"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[] set()\n"


def test_the_recorded_baseline_is_current_for_the_installed_release():
    vllm = sources.installed()
    assert tuple(snapshot.load()) == SUPPORTED, STALE
    release, facts = snapshot.baseline_for(vllm.version)
    if not vllm.version.startswith(release):
        pytest.skip(f"{vllm} is not a supported release")
    survey = check.survey(plugins.own(), vllm)
    assert survey.facts == facts, STALE
    assert [str(finding) for finding in survey.findings(facts) if finding.optimisations] == []


@pytest.mark.parametrize(
    ("version", "release"),
    [
        (f"{SUPPORTED[0]}+cu130", SUPPORTED[0]),
        (f"{SUPPORTED[0]}.post1", SUPPORTED[0]),
        (f"{SUPPORTED[1]}rc1", SUPPORTED[1]),
        ("99.0", SUPPORTED[-1]),
        ("0.1.dev1+g0123abc", SUPPORTED[-1]),
        (None, SUPPORTED[-1]),
    ],
)
def test_a_vllm_is_compared_with_the_last_supported_release_up_to_it(version, release):
    assert snapshot.baseline_for(version)[0] == release


@pytest.mark.slow
def test_a_newer_vllm_gets_a_break_for_a_hook_and_a_diff_for_a_body(tmp_path, findings):
    package = copy_vllm(tmp_path, f"{sources.installed().version}.1")
    gpu = package / "v1/worker/gpu"
    rewrite(package / "platforms/interface.py", "import_ir_kernels", "load_ir_kernels")
    add_statement(gpu / "block_table.py", "append_block_ids", "print(1)")
    add_statement(gpu / "input_batch.py", "_prepare_pos_seq_lens_kernel", "print(2)")
    add_statement(gpu / "sample/gumbel.py", "_gumbel_sample_kernel", "print(3)")
    add_statement(gpu / "spec_decode/rejection_sampler.py", "_verify", "print(4)")
    add_statement(package / "compilation/breakable_cudagraph.py", "_replay", "print(5)")
    add_statement(gpu / "model_runner.py", "sample_tokens", "'A docstring.'  # and a comment")
    add_statement(gpu / "model_runner.py", "pool", "print(6)")
    found = [finding for finding in findings(package) if finding["is_new"]]

    [hook] = [f for f in found if f["is_break"] and f["file"] == "vllm_plugin/platform.py"]
    assert "import_ir_kernels` no longer overrides" in hook["message"]
    assert "`load_ir_kernels`" in hook["replacement"]
    affected = collections.defaultdict(set)
    for finding in (finding for finding in found if finding["kind"] == "changed"):
        assert finding["severity"] == "warning"
        [number] = re.findall(r"\n\+ +print\((\d)\)", finding["diff"])
        affected[int(number)].update(finding["optimisations"])
    assert affected == {
        1: {PINNED_BLOCK_TABLES, FAST_STEP, DRAFTING},
        2: {FAST_STEP},
        3: {SAMPLER, VERIFICATION, FAST_STEP},
        4: {VERIFICATION},
        5: {PROMPT_GRAPHS},
    }


def test_a_change_is_reported_without_its_diff_if_the_baseline_cannot_be_had(
    tmp_path, run, monkeypatch
):
    ours = {"p.py": "import vllm\nBYPASSED = {'fast': ['vllm.core.step']}"}
    plugin = plugins.at(write_tree(tmp_path / "plugin", ours))
    monkeypatch.setattr(plugins, "own", lambda: plugin)
    monkeypatch.setattr(snapshot, "load", lambda: {"1.0": {"body step step=000000"}})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    result = run(write_tree(tmp_path / "checkout", vllm_files("def step(): print()")))
    assert result.status == 0
    assert "p.py:2: new warning [changed]" in result.out
    assert "no diffs" in result.err


@pytest.mark.slow
@pytest.mark.parametrize("release", SUPPORTED)
def test_each_supported_release_shows_no_break_and_matches_its_record(release):
    with sources.open_vllm(release) as vllm:
        survey = check.survey(plugins.own(), vllm)
    assert survey.facts == snapshot.load()[release], STALE
    assert [str(f) for f in survey.findings(survey.facts) if f.is_break or f.optimisations] == []


@pytest.mark.slow
@pytest.mark.parametrize(("older", "newer"), list(itertools.pairwise(SUPPORTED)))
def test_each_supported_release_would_have_started_while_it_was_untested(run, older, newer):
    result = run(newer, "--baseline", older)
    assert result.status == 0, result.out


@pytest.mark.slow
def test_the_redirect_to_the_null_block_is_flagged(findings):
    found = findings("0.36.0", "--baseline", "0.35.0")
    [finding] = [f for f in found if f["symbol"].endswith("BlockTables.append_block_ids")]
    assert (finding["kind"], finding["file"]) == ("changed", "worker/block_tables.py")
    assert PINNED_BLOCK_TABLES in finding["optimisations"]
    assert "redirect_writes_to_null_block" in finding["diff"]
