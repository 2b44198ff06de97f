"""The plugin beside stock vLLM, at default memory settings: `python -m benchmarks.engines`."""

import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.report import Report, Row, describe_setup, parse_arguments
from benchmarks.step_profile import StepProfile

MEASURES = {
    "step 1": ("decode step, batch 1", "ms"),
    "step 8": ("decode step, batch 8", "ms"),
    "step 64": ("decode step, batch 64", "ms"),
    "top-p step 8": ("decode step, batch 8, top-p 0.9", "ms"),
    "top-p step 64": ("decode step, batch 64, top-p 0.9", "ms"),
    "prompt": ("8,192-token prompt", "ms"),
    "throughput": ("throughput, 128 x (256 in, 256 out)", "tokens/s"),
    "capacity": ("KV-cache capacity", "tokens"),
}
# Of the log-probabilities' spread. Unrelated engines differ by 1.4; bf16 rounding by hundredths.
MOST_DISAGREEMENT = 0.1


def run_engines(model: str) -> list[dict[str, Any]]:
    """The plugin's results, then stock vLLM's."""
    with tempfile.TemporaryDirectory() as folder:
        paths = {target: Path(folder, f"{target}.json") for target in ("cuda", "off")}
        processes = [
            subprocess.Popen(
                [sys.executable, "-m", "benchmarks.engine_run", model, path],
                env={**os.environ, "VLLM_TRITON_TARGET": target},
            )
            for target, path in paths.items()
        ]
        exit_codes = [process.wait() for process in processes]
        if any(exit_codes):
            raise SystemExit("An engine failed; its log is above.")
        return [json.loads(path.read_text()) for path in paths.values()]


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
    args = parse_arguments(__doc__, "engines", model=True)
    ours, stock = run_engines(args.model)
    spread = statistics.stdev(stock["forced"])
    check_agreement(ours["forced"], stock["forced"], spread)
    check_agreement(*while_alike(ours["greedy"], stock["greedy"]), spread)
    rows = [
        Row("", case, unit, round(ours[key], 3), round(stock[key], 3))
        for key, (case, unit) in MEASURES.items()
    ]
    setup = f"{Path(args.model).name} on {describe_setup(ours['card'])}"
    Report(args.name, "Stock vLLM", setup, rows).write(args.out)
    if ours["profile"]:
        profile = StepProfile(setup, step_us=1000 * ours["step 1"], **ours["profile"])
        profile.write(args.out / f"{args.name}-profile.json")


if __name__ == "__main__":
    main()
