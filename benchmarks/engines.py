"""The plugin beside stock vLLM, at default memory settings: `python -m benchmarks.engines`."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.report import Report, Row, describe_setup

MEASURES = {
    "step 1": ("decode step, batch 1", "ms"),
    "step 8": ("decode step, batch 8", "ms"),
    "step 64": ("decode step, batch 64", "ms"),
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


def check_agreement(ours: list[float], theirs: list[float]) -> None:
    difference = math.dist(ours, theirs) / math.sqrt(len(theirs)) / statistics.stdev(theirs)
    print(f"The log-probabilities differ by {difference:.3f} of their spread.")
    if not difference <= MOST_DISAGREEMENT:
        raise SystemExit("The engines disagree.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen/Qwen3-8B", help="only its config.json is read")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="a folder")
    parser.add_argument("--name", default="engines", help="of the files written there")
    args = parser.parse_args()
    ours, stock = run_engines(args.model)
    check_agreement(ours["log_probabilities"], stock["log_probabilities"])
    rows = [
        Row("", case, unit, round(ours[key], 3), round(stock[key], 3))
        for key, (case, unit) in MEASURES.items()
    ]
    setup = f"{Path(args.model).name} on {describe_setup(ours['card'])}"
    Report(args.name, "Stock vLLM", setup, rows).write(args.out)


if __name__ == "__main__":
    main()
