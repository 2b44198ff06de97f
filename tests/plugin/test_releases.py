"""A vLLM outside the tested list."""

from importlib import metadata

import pytest
from packaging.version import Version

from tests.e2e.drafters import LOOKUP
from tests.e2e.seeded import TINY, assert_equal_in_fp32, build_model, complete, random_prompts
from tests.e2e.server import serve
from tests.e2e.test_speculation import drafting
from tests.support import run_python, with_path
from tests.upstream.copies import add_statement, copy_vllm, rewrite
from vllm_plugin.compat import optimisations, releases, untested
from vllm_plugin.errors import UnsupportedError

UNTESTED = f"{Version(metadata.version('vllm')).base_version}.1"
GPU = "v1/worker/gpu"
START = "from vllm.platforms import current_platform; current_platform.pre_register_and_update()"


@pytest.fixture
def installed(monkeypatch):
    def check(version):
        for module in releases, untested:
            monkeypatch.setattr(module, "version", lambda name: version)
        return untested.check_release.__wrapped__()

    return check


@pytest.mark.parametrize("version", [*releases.SUPPORTED, f"{releases.SUPPORTED[-1]}+cu130"])
def test_a_tested_release_is_not_examined_and_draws_no_warning(installed, monkeypatch, version):
    monkeypatch.delattr(untested, "contract_findings")
    assert installed(version) is None
    assert untested.turned_off() == set()


def test_an_older_release_is_refused(installed):
    with pytest.raises(
        UnsupportedError, match=rf"needs vLLM {releases.SUPPORTED[0]} or later, and 0.32"
    ):
        installed("0.32.0")


def test_a_newer_release_that_keeps_the_contract_draws_a_warning_and_loses_nothing(installed):
    assert "has not been tested with vLLM 0.99.0" in installed("0.99.0")
    assert untested.turned_off() == set()


def test_a_newer_release_that_breaks_the_contract_stops_with_the_list(tmp_path):
    package = copy_vllm(tmp_path, UNTESTED)
    rewrite(package / "v1/attention/backend.py", "block_table_tensor", "block_table_rows")
    rewrite(package / f"{GPU}/model_states/encoder_only.py", "encoder_attn_groups", "groups")

    done = run_python("-c", START, check=False, PYTHONPATH=with_path(tmp_path))
    assert done.returncode != 0
    message = done.stderr[done.stderr.rindex("UnsupportedError") :]
    assert f"has not been tested with vLLM {UNTESTED}, which changed" in message
    assert "compat/batch.py:" in message
    assert "block_table_tensor" in message
    assert "encoder_attn_groups" in message  # which is read under a guard


def serve_changed(folder, *arguments, **variables):
    """The copy of vLLM in `folder`. Returns the log, and what the last worker launched."""
    model = build_model(folder / "model", "qwen3", **TINY)
    arguments = "--dtype", "float32", "--max-model-len", 128, *arguments
    with serve(model, *arguments, PYTHONPATH=with_path(folder), **variables) as server:
        prompts = random_prompts([5, 19], TINY["vocab_size"])
        assert_equal_in_fp32(model, complete(server, prompts, 6, echo=False))
        extras = {"ignore_eos": True}
        server.client.completions.create(
            model="model", prompt=[7, 8, 9] * 4, temperature=0, max_tokens=12, extra_body=extras
        )
        report = server.call("report", worker=-1)
        return server.log, report


def test_work_that_a_newer_release_adds_to_a_step_turns_the_fast_step_off(tmp_path):
    runner = copy_vllm(tmp_path, UNTESTED) / f"{GPU}/model_runner.py"
    add_statement(runner, "sample", "logger.info('vLLM samples')")
    log, report = serve_changed(tmp_path)
    assert f"so these are off: {optimisations.FAST_STEP}." in log
    assert "`GPUModelRunner.sample`" in log
    assert report["whole_step_sizes"] is None
    assert log.count("vLLM samples") >= 6 + 12
    assert "begin_decode_kernel" not in report["launches"]
    assert {"gather_tables_kernel", "scan_kernel"} <= report["launches"].keys()


@pytest.mark.slow
def test_workers_that_are_spawned_turn_off_the_same(tmp_path):
    gpu = copy_vllm(tmp_path, UNTESTED) / GPU
    add_statement(gpu / "block_table.py", "append_block_ids", "print('vLLM appends', flush=True)")
    add_statement(gpu / "sample/sampler.py", "sample", "print('vLLM draws', flush=True)")
    add_statement(gpu / "cudagraph_utils.py", "run_pw_graph", "assert model")
    arguments = "--distributed-executor-backend", "mp"
    log, report = serve_changed(tmp_path, *arguments, VLLM_WORKER_MULTIPROC_METHOD="spawn")
    off = optimisations.BYPASSED.keys() - {optimisations.UNCOPIED_STATES}  # Its code is unchanged.
    assert f"so these are off: {', '.join(sorted(off))}." in log
    assert "vLLM appends" in log
    assert "vLLM draws" in log
    assert report["whole_step_sizes"] is None
    assert not {"gather_tables_kernel", "scan_kernel"} & report["launches"].keys()
    assert report["prompt_graphs"] != "MixedGraphs"


@pytest.mark.slow
def test_a_changed_rejection_sampler_checks_the_drafts(tmp_path):
    verifier = copy_vllm(tmp_path, UNTESTED) / f"{GPU}/spec_decode/rejection_sampler.py"
    add_statement(verifier, "__call__", "print('vLLM verifies', flush=True)")
    log, report = serve_changed(tmp_path, *drafting(**LOOKUP))
    assert f"so these are off: {optimisations.VERIFICATION}." in log
    assert "vLLM verifies" in log
    assert "accept_drafts_kernel" not in report["launches"]
