"""The table of docs/features.md, from the results that `pytest --record-features` has kept."""

import json
import re
from pathlib import Path

from tabulate import tabulate

from tests.support import ON_GPU, ROOT

PAGE, RESULTS = ROOT / "docs" / "features.md", Path(__file__).with_name("features.json")
TARGETS = ("interpreter", "gpu")

# Each with the starts of its tests' ids, without "tests/e2e/test_".
FEATURES = {
    "Chunked prefill, prefix caching, preemption": ["scheduling.py"],
    "Structured output": ["api.py::test_structured_output"],
    "Tool calls": ["api.py::test_a_tool_call"],
    "Prompt log-probabilities": ["api.py::test_prompt_log"],
    "`n` > 1": ["api.py::test_several_answers"],
    "Prompt embeddings, processed log-probabilities": ["api.py::test_flags_that_keep"],
    "The torch profiler": ["api.py::test_the_profiler"],
    "Speculation: n-gram": ["speculation.py::test_ngram"],
    "Speculation: EAGLE-3": ["speculation.py::test_eagle3"],
    "Speculation: MTP": ["speculation.py::test_deepseeks"],
    "Speculation: DFlash": [
        "drafts.py::test_a_random_schedule_gets_the_tokens_of_its_seeds[DFlash"
    ],
    "Speculation: a draft model": [
        "drafts.py::test_a_random_schedule_gets_the_tokens_of_its_seeds[draft model"
    ],
    "Sampling rules and grammars on the fast step": ["fast_step.py::test_they_are"],
    "LoRA, loaded at run time": ["lora.py"],
    "FP8 KV cache": ["fp8_cache.py"],
    "Embedding": ["encoders.py::test_embeddings"],
    "Reranking": ["encoders.py::test_a_reranker"],
    "Whisper": ["encoders.py::test_whisper"],
    "Vision-language models": ["vision.py"],
    "Hybrid models (Qwen3.5)": ["hybrid.py"],
    "Quantised weights": ["quantised.py"],
    "Shared prefixes, read once": ["prefixes.py"],
    "Batch invariance": ["invariance.py"],
    "Tensor parallelism": ["parallel.py::test_two_ranks[tensor"],
    "Expert parallelism": ["parallel.py::test_two_ranks[expert"],
    "Pipeline parallelism": ["parallel.py::test_two_ranks[pipeline"],
    "Data parallelism": ["parallel.py::test_data_parallelism"],
    "Those four, on two nodes": ["nodes.py::test_two_nodes"],
    "A lost node ends the server": ["nodes.py::test_losing"],
    "Ray": ["parallel.py::test_a_ray_cluster"],
    "The feature mixes of `test_mixes.py`": ["mixes.py"],
    "A soak with 256 clients": ["soak.py::test_a_soak"],
    "A killed worker ends the server": ["soak.py::test_a_killed"],
    "A killed worker of two ends it": ["faults.py::test_one_killed"],
    "Unwritable or damaged caches": ["faults.py::test_cache_folders", "faults.py::test_every"],
    "A prompt of 128k tokens": ["long_prompt.py"],
    "Sleep mode": ["sleep.py"],
    "Weight offloading": ["weight_offloading.py"],
    "KV offloading": ["kv_offloading.py"],
    "Split prefill and decode over NIXL": ["connectors.py"],
    "Weight transfer": ["weight_transfer.py"],
    "Routed experts": ["routed_experts.py"],
}
# Each with its flag in tests/plugin/flags.py.
REFUSED = {
    "Other KV connectors": "kv-transfer-config",
    "Context parallelism": "decode-context-parallel-size",
    "Dual-batch overlap": "enable-dbo",
    "Expert load balancing": "enable-eplb",
}
ROWS = [
    *(
        (name, "works", [f"tests/e2e/test_{start}" for start in starts])
        for name, starts in FEATURES.items()
    ),
    *(
        (name, "refused", [f"tests/plugin/test_flags.py::test_a_flag_is_refused_by_name[{flag}]"])
        for name, flag in REFUSED.items()
    ),
]


def verdict(results, starts, if_passed):
    """`results` says whether each test passed, by its id."""
    found = [[ok for test, ok in results.items() if test.startswith(start)] for start in starts]
    if not all(map(all, found)):
        return "FAILS"
    return if_passed if all(found) else "not run"


def with_table(page):
    results = json.loads(RESULTS.read_text())
    rows = [
        (name, *(verdict(results[target], starts, word) for target in TARGETS))
        for name, word, starts in ROWS
    ]
    table = tabulate(rows, ["Feature", "On the interpreter", "On a GPU"], "github")
    block = f"<!-- features -->\n{table}\n<!-- end -->"
    return re.sub(r"<!-- features -->.*?<!-- end -->", block, page, flags=re.S)


class Recorder:
    """A pytest plugin. Tests that were skipped, or not selected, keep their last result."""

    def __init__(self):
        self.passed = {}

    def pytest_runtest_logreport(self, report):
        test = report.nodeid.partition("@")[0]  # pytest-xdist appends the group.
        listed = any(test.startswith(tuple(starts)) for _, _, starts in ROWS)
        if listed and (report.failed or (report.passed and report.when == "call")):
            self.passed[test] = report.passed

    def pytest_sessionfinish(self):
        results = json.loads(RESULTS.read_text())
        results[TARGETS[ON_GPU]] |= self.passed
        RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
        PAGE.write_text(with_table(PAGE.read_text()))
