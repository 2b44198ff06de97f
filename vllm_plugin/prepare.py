"""`vllm-plugin warm` and `vllm-plugin tune`: work that is done once, ahead of serving a model."""

import contextlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_plugin.errors import UnsupportedError
from vllm_plugin.targets.selection import require_target, start_kernels

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def config_without_weights(words: Sequence[str]) -> "VllmConfig":
    """Return the config of a `vllm serve` command line, with dummy weights for the model's."""
    from vllm_plugin.serve_arguments import engine_arguments, engine_config, parse_serve_line

    parsed = parse_serve_line(words)
    parsed.load_format, parsed.model_loader_extra_config = "dummy", {}
    try:
        config = engine_config(engine_arguments(parsed), headless=parsed.headless)
    except (OSError, ValueError) as error:
        raise UnsupportedError(f"vLLM cannot set up {parsed.model}: {error}") from error
    if config.model_config.is_multimodal_model:  # Its processor needs the tokenizer.
        config.model_config.skip_tokenizer_init = parsed.skip_tokenizer_init
    return config


def _refuse_other_machines(config: "VllmConfig") -> None:
    """Refuse an engine that would wait for ranks which other commands start."""
    parallel = config.parallel_config
    lacks_replicas = parallel.data_parallel_size_local < parallel.data_parallel_size
    if parallel.nnodes > 1 or (lacks_replicas and parallel.data_parallel_backend != "ray"):
        raise UnsupportedError(
            "warm cannot start one part of a server whose other ranks are started elsewhere. "
            "Drop --nnodes and the data-parallel flags, or let the first start fill the cache."
        )


def warm(words: Sequence[str]) -> int:
    """Start an engine as `vllm serve` would, but on dummy weights, so that none are fetched."""
    target = require_target()
    config = config_without_weights(words)
    _refuse_other_machines(config)
    from vllm_plugin.ops import interpreter

    if interpreter.is_on():
        print(f"The target {target.name} compiles nothing, so there is nothing to warm.")
        return 0

    import triton
    from vllm.v1.engine.llm_engine import LLMEngine

    LLMEngine.from_vllm_config(config, disable_log_stats=True).engine_core.shutdown()
    print(f"The kernels for {config.model_config.model} are in {triton.knobs.cache.dir}")
    return 0


def _without_replaced_ops(cases: dict[Any, str], replaced: Collection[str]) -> dict[Any, str]:
    """Drop the cases of ops that do not run our kernels, whose tiles would never be launched."""
    from vllm_plugin.ops.shapes import AttentionShape, ProductShape

    ops = {ProductShape: "linear", AttentionShape: "paged_attention"}
    op_of = {case: ops.get(type(case[0]), "quantised_linear") for case in cases}
    if skipped := sorted({*op_of.values()} & {*replaced}):
        what = f"These ops are replaced or on torch, so they are not tuned: {', '.join(skipped)}"
        if skipped == sorted({*op_of.values()}):
            raise UnsupportedError(f"{what}. Move them to the plugin's kernels first.")
        print(what)
    return {case: name for case, name in cases.items() if op_of[case] not in replaced}


def tune(words: Sequence[str], only: str | None, out: Path | None) -> int:
    """Add the model's shapes to this card's table. Fails if any tile gave a wrong answer."""
    target, device = start_kernels(tuned=False)
    import torch
    from tqdm import tqdm

    from vllm_plugin.ops.runtime import runtime_for
    from vllm_plugin.ops.tuning.sweep import Sweep
    from vllm_plugin.targets.tables import add_to_table, report_ignored, table_path

    config = config_without_weights(words)
    from vllm_plugin.worker.tuning_cases import cases_to_tune

    runtime, card = runtime_for("device", torch.empty(0, device=device)), target.card(device)
    if runtime.invariant:
        raise UnsupportedError("VLLM_BATCH_INVARIANT=1 fixes the tiles. Unset it to tune.")
    path = out or table_path(target.name, card)
    # A table that cannot be added to is refused before the sweep.
    report_ignored(path, add_to_table(path, card, runtime.limits, {}))
    if not (cases := cases_to_tune(config, runtime, only)):
        raise UnsupportedError(f"The model has no {only} that can be tuned. Drop --only.")
    cases = _without_replaced_ops(cases, runtime.kernels)
    sweep, wrong = Sweep(runtime, device, list(cases)), 0
    for _ in tqdm(sweep.precompile(), "Compiling kernels"):
        pass
    on_gpu = device.type == "cuda"
    with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
        for case, name in cases.items():
            outcome = sweep.run(case)
            tile, speedup = outcome.choice
            print(f"{name}: {f'{speedup:.2f}x with {tile}' if tile else 'the default stays'}")
            for tile, error in outcome.wrong.items():
                print(f"  WRONG ANSWER from {tile}: {error}")
            wrong += len(outcome.wrong)
            add_to_table(path, card, runtime.limits, {case: outcome.choice})
    print(f"Saved to {path}")
    return 1 if wrong else 0
