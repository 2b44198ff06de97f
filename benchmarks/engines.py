"""The plugin beside stock vLLM, at default memory settings: `python -m benchmarks.engines`."""

import argparse
import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.agreement import check_engines
from benchmarks.checkpoint_shapes import IMAGE_FAMILIES, load_config
from benchmarks.report import Report, Row, describe_setup, parse_arguments
from benchmarks.seeded_tokenizer import write_tokenizer
from benchmarks.step_profile import StepProfile
from benchmarks.turns import TARGETS, Job, run_in_turn
from benchmarks.variants import Variant, fixed_cache, stored_format

MEASURES = {
    "step-1": ("decode step, batch 1", "ms"),
    "step-8": ("decode step, batch 8", "ms"),
    "step-64": ("decode step, batch 64", "ms"),
    "top-p-8": ("decode step, batch 8, top-p 0.9", "ms"),
    "top-p-64": ("decode step, batch 64, top-p 0.9", "ms"),
    "filters-8": ("decode step, batch 8, top-p and top-k", "ms"),
    "penalty-8": ("decode step, batch 8, top-p, top-k and a presence penalty", "ms"),
    "schema-8": ("decode step, batch 8, a JSON schema each", "ms"),
    "verify-1": ("verify step, batch 1", "ms"),
    "verify-8": ("verify step, batch 8", "ms"),
    "image-1": ("decode step after an image, batch 1", "ms"),
    "image-8": ("decode step after an image, batch 8", "ms"),
    "short-prompt": ("256-token prompt", "ms"),
    "prompt": ("8,192-token prompt", "ms"),
    "throughput": ("throughput, 128 x (256 in, 256 out)", "tokens/s"),
    "stream": ("stream of 128-token prompts", "tokens/s"),
    "long-stream": ("stream of 1,024-token prompts", "tokens/s"),
    "clients": ("64 clients, 512 to 1,536 in, 128 to 384 out", "tokens/s"),
    "capacity": ("KV-cache capacity", "tokens"),
    "weights": ("memory that the weights take", "GiB"),
    "cold-start": ("start after imports, empty caches", "s"),
    "warm-start": ("start after imports, full caches", "s"),
}
STARTS = ("cold-start", "warm-start")
VERIFY_STEPS = ("verify-1", "verify-8")
IMAGE_STEPS = ("image-1", "image-8")
SCHEMA_STEP = "schema-8"
HEADLINE = ("step-1", "step-64", "short-prompt", "prompt", "clients")
CACHES = ("TRITON_CACHE_DIR", "VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
PREPARE = "benchmarks.engine_run:prepare"


def measurable(variant: Variant, kv_gib: float | None, family: str = "") -> list[str]:
    """List the cases that these flags can measure.

    A seeded drafter is hardly ever right, so its throughput in tokens says nothing.
    """
    cases = [*VERIFY_STEPS, "prompt", "capacity", "weights"]
    if not variant.drafts:
        cases = [case for case in MEASURES if case not in VERIFY_STEPS]
    left_out = ("capacity", *STARTS) if kv_gib else () if variant.is_plain else STARTS
    no_images = () if family in IMAGE_FAMILIES else IMAGE_STEPS
    return [case for case in cases if case not in (*left_out, *no_images)]


def choose_cases(
    asked: list[str] | None, variant: Variant, kv_gib: float | None, family: str
) -> list[str]:
    possible = measurable(variant, kv_gib, family)
    usual = (
        IMAGE_STEPS
        if family == "qwen3_vl"
        else HEADLINE
        if variant.stored and not variant.drafts
        else possible
    )
    cases = asked or [case for case in usual if case != SCHEMA_STEP]  # It needs a tokenizer.
    if others := [case for case in cases if case not in possible]:
        raise SystemExit(
            f"This model and these flags cannot measure {', '.join(others)}. "
            f"Give --cases any of {', '.join(possible)}."
        )
    return cases


def run_engines(
    model: str, cases: list[str], kv_gib: float | None, variant: Variant, repeats: int
) -> list[dict[str, Any]]:
    """Run both engines, and return the plugin's results, then stock vLLM's."""
    timed_starts, others = set(cases) & set(STARTS), [case for case in cases if case not in STARTS]
    with tempfile.TemporaryDirectory() as folder:
        images = any(case in IMAGE_STEPS for case in cases)
        engine, adapter = variant.set_up(model, Path(folder), images)
        model = engine.pop("model", model)
        if SCHEMA_STEP in cases:
            config = load_config(model)
            write_tokenizer(Path(folder, "words"), config.get("text_config", config)["vocab_size"])
            engine |= {"tokenizer": str(Path(folder, "words")), "skip_tokenizer_init": False}
        engine |= fixed_cache(kv_gib)
        common = {"model": model, "engine": engine, "adapter": adapter, "repeats": repeats}
        jobs = []
        for part, target in itertools.product(
            [None, others] if timed_starts else [others], TARGETS
        ):
            variables = {name: str(Path(folder, target, name)) for name in CACHES if timed_starts}
            variables["VLLM_TRITON_TARGET"] = target
            jobs.append(Job(PREPARE, common | {"cases": part}, variables))
        results = run_in_turn(jobs)
    return [
        {**last, "cold-start": first["start"], "warm-start": last["start"]}
        for first, last in zip(results[:2], results[-2:], strict=True)
    ]


def main() -> None:
    own = argparse.ArgumentParser(add_help=False)
    own.add_argument(
        "--cases", nargs="+", choices=MEASURES, help="the default depends on the model"
    )
    own.add_argument("--kv-gib", type=float, help="fixes each cache, and starts both at once")
    own.add_argument("--repeats", type=int, default=3, help="of each run; the median counts")
    Variant.add_flags(own)
    args = parse_arguments(__doc__, "engines", model=True, own=own)
    config = load_config(args.model)
    args.stored = stored_format(config)
    variant = Variant(*(getattr(args, name) for name in Variant._fields))
    cases = choose_cases(args.cases, variant, args.kv_gib, config["model_type"])
    ours, stock = run_engines(args.model, cases, args.kv_gib, variant, args.repeats)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / f"{args.name}-raw.json").write_text(json.dumps({"plugin": ours, "stock": stock}))
    check_engines(ours, stock, variant.limits)
    rows = [
        Row("", case, unit, round(ours[key], 3), round(stock[key], 3))
        for key, (case, unit) in MEASURES.items()
        if key in cases
    ]
    setup = f"{Path(args.model).name} on {describe_setup(ours['card'], variant.describe())}"
    Report(args.name, "Stock vLLM", setup, rows, stock["backends"]).write(args.out)
    if ours["profile"]:
        profile = StepProfile(setup, step_us=1000 * ours["step-1"], **ours["profile"])
        profile.write(args.out / f"{args.name}-profile.json")


if __name__ == "__main__":
    main()
