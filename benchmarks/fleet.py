"""Sleep and KV offloading beside stock vLLM's: `python -m benchmarks.fleet`."""

import argparse
from pathlib import Path
from typing import Any

from benchmarks.agreement import BF16_LIMITS, check_engines
from benchmarks.checkpoint_shapes import read_config
from benchmarks.engines import PREPARE
from benchmarks.report import Report, Row, describe_setup, parse_arguments
from benchmarks.turns import TARGETS, Job, run_in_turn
from benchmarks.variants import SEEDED_FORMAT, fixed_cache

ENGINE = {
    "load_format": SEEDED_FORMAT,
    "max_model_len": 8448,
    "max_num_seqs": 64,
    "enable_prefix_caching": True,
    "enable_sleep_mode": True,
}
WITHOUT_CONNECTOR = {
    "step-1": ("decode step, batch 1", "ms"),
    "sleep-1": ("3 rounds of sleep at level 1 and wake", "s"),
    "sleep-2": ("20 rounds of sleep at level 2, new weights and wake", "s"),
}
WITH_CONNECTOR = {
    "step-1": ("decode step, batch 1, beside an idle connector", "ms"),
    "host-prefix": ("first token after 8,192 from host memory", "ms"),
}


def main() -> None:
    own = argparse.ArgumentParser(add_help=False)
    own.add_argument("--kv-gib", type=float, help="fixes each cache, and starts all four at once")
    own.add_argument("--offloading-size", type=float, default=4, help="in GiB of host memory")
    own.add_argument("--repeats", type=int, default=5, help="of each run; the median counts")
    args = parse_arguments(__doc__, "fleet", model=True, own=own)
    read_config(args.model)  # A model that cannot be seeded is refused before any engine starts.
    common = {"model": args.model, "adapter": None, "repeats": args.repeats}
    engine: dict[str, Any] = ENGINE | fixed_cache(args.kv_gib)
    offloading = engine | {"kv_offloading_size": args.offloading_size}
    parts = (WITHOUT_CONNECTOR, engine), (WITH_CONNECTOR, offloading)
    jobs = [
        Job(
            PREPARE,
            common | {"cases": [*cases], "engine": settings},
            {"VLLM_TRITON_TARGET": target},
        )
        for cases, settings in parts
        for target in TARGETS
    ]
    results, rows = run_in_turn(jobs), []
    for (cases, _), ours, stock in zip(parts, results[::2], results[1::2], strict=True):
        check_engines(ours, stock, BF16_LIMITS)
        for key, (case, unit) in cases.items():
            rows.append(Row("", case, unit, round(ours[key], 3), round(stock[key], 3)))
    setup = f"{Path(args.model).name} on {describe_setup(ours['card'])}"
    Report(args.name, "Stock vLLM", setup, rows, stock["backends"]).write(args.out)


if __name__ == "__main__":
    main()
