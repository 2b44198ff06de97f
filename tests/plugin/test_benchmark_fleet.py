"""The fleet benchmark's rounds, on a tiny engine with the benchmark's own settings."""

import pytest
import torch
from transformers import AutoConfig

from benchmarks import engine_run, fleet
from benchmarks.fleet_rounds import returning_prefix_ms, sleeping_seconds
from benchmarks.report import Report
from tests.e2e import forked
from tests.e2e.fleet import needs_vllm_0_36
from tests.e2e.seeded import TINY

PROMPT = {"prompt_token_ids": [*range(5, 38)]}


def spoil_a_norm_after(llm, method):
    original = getattr(llm, method)

    def spoiling(*arguments, **options):
        setattr(llm, method, original)
        with torch.inference_mode():
            forked.runner(llm).get_model().model.norm.weight.mul_(1.1)
        return original(*arguments, **options)

    setattr(llm, method, spoiling)


def complained_of(llm, rounds, *arguments):
    with pytest.raises(SystemExit) as stop:
        rounds(llm, *arguments)
    return str(stop.value)


@pytest.mark.slow
@needs_vllm_0_36
def test_rounds_are_timed_unless_they_change_an_answer(tmp_path):
    settings = TINY | {"architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": 1}
    AutoConfig.for_model("qwen3", **settings).save_pretrained(tmp_path)
    small = {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 64}
    engine = engine_run.ENGINE | fleet.ENGINE | small | {"kv_offloading_size": 1 / 64}
    with forked.engine(tmp_path, block_size=16, **engine) as call:
        assert call(returning_prefix_ms, PROMPT, 1) > 0
        short = {"prompt_token_ids": [5, 6, 7]}
        assert call(sleeping_seconds, short, 1, 1) > 0
        assert call(sleeping_seconds, short, 2, 2) > 0
        call(spoil_a_norm_after, "reset_prefix_cache")
        assert "from host memory" in call(complained_of, returning_prefix_ms, PROMPT, 1)
        call(spoil_a_norm_after, "sleep")
        assert "turned the answer" in call(complained_of, sleeping_seconds, short, 1, 1)


def test_each_row_sets_the_plugins_engine_against_stocks(tmp_path, monkeypatch):
    def results(job):
        is_stock = job.variables["VLLM_TRITON_TARGET"] == "off"
        figure = 1 + 2 * is_stock + 10 * ("kv_offloading_size" in job.arguments["engine"])
        answers = {"forced": [-1.0, -2.0], "greedy": [[(1, -1.0), (2, -1.0)]]}
        cases = dict.fromkeys(job.arguments["cases"], figure)
        return answers | cases | {"card": "a card", "backends": ""}

    AutoConfig.for_model("qwen3", **TINY).save_pretrained(tmp_path)
    monkeypatch.setattr(fleet, "run_in_turn", lambda jobs: [*map(results, jobs)])
    monkeypatch.setattr("sys.argv", ["fleet", f"--model={tmp_path}", f"--out={tmp_path}"])
    fleet.main()
    rows = Report.load(tmp_path / "fleet.json").rows
    assert [(row.plugin, row.peer) for row in rows] == [(1, 3)] * 3 + [(11, 13)] * 2
