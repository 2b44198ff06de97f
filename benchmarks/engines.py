"""The plugin beside stock vLLM, at default memory settings: `python -m benchmarks.engines`."""

import argparse
import itertools
import json
import math
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.report import Report, Row, describe_setup, parse_arguments
from benchmarks.step_profile import StepProfile
from benchmarks.turns import TARGETS, Job, run_in_turn

MEASURES = {
    "step-1": ("decode step, batch 1", "ms"),
    "step-8": ("decode step, batch 8", "ms"),
    "step-64": ("decode step, batch 64", "ms"),
    "top-p-8": ("decode step, batch 8, top-p 0.9", "ms"),
    "top-p-64": ("decode step, batch 64, top-p 0.9", "ms"),
    "prompt": ("8,192-token prompt", "ms"),
    "throughput": ("throughput, 128 x (256 in, 256 out)", "tokens/s"),
    "capacity": ("KV-cache capacity", "tokens"),
    "cold-start": ("start after imports, empty caches", "s"),
    "warm-start": ("start after imports, full caches", "s"),
}
STARTS = ("cold-start", "warm-start")
CACHES = ("TRITON_CACHE_DIR", "VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
PREPARE = "benchmarks.engine_run:prepare"
# Of the log-probabilities' spread. Unrelated engines differ by 1.4; bf16 rounding by hundredths.
MOST_DISAGREEMENT = 0.1


def run_engines(model: str, cases: list[str], kv_gib: float | None) -> list[dict[str, Any]]:
    """The plugin's results, then stock vLLM's."""
    engine: dict[str, Any] = {}
    if kv_gib:
        engine = {"kv_cache_memory_bytes": int(kv_gib * 2**30), "gpu_memory_utilization": 0.05}
    timed_starts, others = set(cases) & set(STARTS), [case for case in cases if case not in STARTS]
    with tempfile.TemporaryDirectory() as folder:
        jobs = []
        for part, target in itertools.product(
            [None, others] if timed_starts else [others], TARGETS
        ):
            variables = {name: str(Path(folder, target, name)) for name in CACHES if timed_starts}
            arguments = {"model": model, "cases": part, "engine": engine}
            jobs.append(Job(PREPARE, arguments, {"VLLM_TRITON_TARGET": target, **variables}))
        results = run_in_turn(jobs)
    return [
        {**last, "cold-start": first["start"], "warm-start": last["start"]}
        for first, last in zip(results[:2], results[-2:], strict=True)
    ]


def while_alike(ours: list[Any], theirs: list[Any]) -> tuple[list[float], list[float]]:
    """Of each request's (token, log-probability) pairs, those of decode steps before the engines
    part. With seeded weights the best tokens are close, so rounding soon picks another."""
    pairs = []
    for request in zip(ours, theirs, strict=True):
        alike = itertools.takewhile(lambda at: at[0][0] == at[1][0], zip(*request, strict=True))
        pairs += [(our[1], their[1]) for our, their in alike][1:]
    if len(pairs) < len(theirs):
        raise SystemExit("The engines disagree on their greedy tokens.")
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def check_agreement(ours: list[float], theirs: list[float], spread: float) -> None:
    difference = math.dist(ours, theirs) / math.sqrt(len(theirs)) / spread
    print(f"The log-probabilities differ by {difference:.3f} of their spread.")
    if not difference <= MOST_DISAGREEMENT:
        raise SystemExit("The engines disagree.")


def main() -> None:
    own = argparse.ArgumentParser(add_help=False)
    own.add_argument("--cases", nargs="+", choices=MEASURES, default=list(MEASURES))
    own.add_argument("--kv-gib", type=float, help="fixes each cache, and starts both at once")
    args = parse_arguments(__doc__, "engines", model=True, own=own)
    if args.kv_gib and {"capacity", *STARTS} & set(args.cases):
        raise SystemExit("--kv-gib cannot measure capacity or starts; name the rest with --cases.")
    ours, stock = run_engines(args.model, args.cases, args.kv_gib)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / f"{args.name}-raw.json").write_text(json.dumps({"plugin": ours, "stock": stock}))
    spread = statistics.stdev(stock["forced"])
    check_agreement(ours["forced"], stock["forced"], spread)
    check_agreement(*while_alike(ours["greedy"], stock["greedy"]), spread)
    rows = [
        Row("", case, unit, round(ours[key], 3), round(stock[key], 3))
        for key, (case, unit) in MEASURES.items()
        if key in args.cases
    ]
    setup = f"{Path(args.model).name} on {describe_setup(ours['card'])}"
    Report(args.name, "Stock vLLM", setup, rows).write(args.out)
    if ours["profile"] and "step-1" in ours:
        profile = StepProfile(setup, step_us=1000 * ours["step-1"], **ours["profile"])
        profile.write(args.out / f"{args.name}-profile.json")


if __name__ == "__main__":
    main()
