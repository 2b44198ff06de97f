"""Cascade attention's cost when no prefix is shared: `python -m benchmarks.unshared`."""

import os
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from vllm import LLM

from benchmarks.engine_run import ENGINE, WorkerCalls
from benchmarks.measurements import Measurements
from benchmarks.report import Report, Row, describe_setup, parse_arguments
from benchmarks.turns import turn

ROUNDS = 5
SETTINGS = {
    "enable_prefix_caching": True,
    "kv_cache_memory_bytes": 6 << 30,
    "gpu_memory_utilization": 0.05,
    "worker_extension_cls": "benchmarks.unshared.CascadeSwitch",
}


class CascadeSwitch(WorkerCalls):
    def set_cascade(self, is_on: bool) -> None:
        runner = self.model_runner
        built = vars(self).setdefault("built_cascade", runner.cascade)
        if not built.is_possible:
            raise RuntimeError("This model never shares prefixes, so there is nothing to compare.")
        never = SimpleNamespace(pays_for=lambda requests: False, tell_builders=lambda batch: None)
        runner.cascade = built if is_on else never


def on_and_off(llm: LLM, case: Callable[[], float]) -> list[float]:
    """Return the medians with cascade attention on and off, over rounds that alternate the order.

    Every run has prompts of its own.
    """
    values: dict[Any, list[float]] = {True: [], False: []}
    for index in range(ROUNDS):
        for is_on in index % 2 == 0, index % 2 == 1:
            llm.collective_rpc("set_cascade", args=(is_on,))
            values[is_on].append(case())
    return [round(statistics.median(each), 3) for each in values.values()]


def main() -> None:
    args = parse_arguments(__doc__, "unshared", model=True)
    os.environ["VLLM_TRITON_TARGET"] = "cuda"
    with turn(alone=False):
        llm = LLM(args.model, **ENGINE | SETTINGS)
    (card,) = llm.collective_rpc("card")
    measure = Measurements(llm, None, repeats=1)
    cases: dict[tuple[str, str], Callable[[], float]] = {
        ("decode step, batch 64", "ms"): partial(measure.step_ms, 64),
        ("stream of 128-token prompts", "tokens/s"): partial(measure.stream_tokens_per_second, 128),
    }
    with turn(alone=True):
        rows = [Row("", *named, *on_and_off(llm, case)) for named, case in cases.items()]
    llm.llm_engine.engine_core.shutdown()
    setup = f"{Path(args.model).name} on {describe_setup(card)}"
    Report(args.name, "Sharing off", setup, rows).write(args.out)


if __name__ == "__main__":
    main()
