"""The plugin beside stock vLLM, at default memory settings: `python -m benchmarks.engines`."""

import argparse
import itertools
import json
import math
import statistics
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
}
# Of the log-probabilities' spread. Unrelated engines differ by 1.4; bf16 rounding by hundredths.
MOST_DISAGREEMENT = 0.1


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
    own.add_argument("--engine", type=json.loads, default={}, help="more arguments of LLM, as JSON")
    args = parse_arguments(__doc__, "engines", model=True, own=own)
    arguments = {"model": args.model, "cases": args.cases, "engine": args.engine}
    ours, stock = run_in_turn(
        [
            Job("benchmarks.engine_run:prepare", arguments, {"VLLM_TRITON_TARGET": t})
            for t in TARGETS
        ]
    )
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
