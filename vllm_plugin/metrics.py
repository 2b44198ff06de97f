"""The counter of steps by their path, from the worker to `/metrics`.

vLLM's statistics have no field for a plugin, so a step's path travels after the name of its CUDA
graph mode. `--cudagraph-metrics` prints that too.
"""

from collections.abc import Callable
from typing import Any

from prometheus_client import Counter
from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.config import CUDAGraphMode, VllmConfig

_FAST, _VLLM = ", the fast step", ", vLLM's path for "


def graph_stats(
    tokens: int, padding: int = 0, mode: CUDAGraphMode = CUDAGraphMode.NONE
) -> CUDAGraphStat:
    return CUDAGraphStat(tokens, tokens + padding, padding, str(mode))


def with_path(stats: CUDAGraphStat, cause: str | None) -> CUDAGraphStat:
    """Add that the step was a fast one, or the `cause` for which it was not."""
    mode = stats.runtime_mode + (_FAST if cause is None else _VLLM + cause)
    counts = stats.num_unpadded_tokens, stats.num_padded_tokens, stats.num_paddings
    return CUDAGraphStat(*counts, mode)


def add_counter(
    initialise: Callable[..., None], logger: Any, vllm_config: VllmConfig, *args: Any, **kwargs: Any
) -> None:
    """Stand around `PrometheusStatLogger.__init__`, which drops every earlier metric of vLLM's."""
    initialise(logger, vllm_config, *args, **kwargs)
    logger.plugin_steps = Counter(
        "vllm:plugin_steps",
        "Engine steps, by the path that they took and the reason for vLLM's.",
        ["model_name", "engine", "path", "reason"],
    )
    for labels in logger.per_engine_labelvalues.values():
        logger.plugin_steps.labels(*labels, "fast", "")  # so that a zero is seen


def count_step(
    record: Callable[..., None], logger: Any, scheduler_stats: Any, iteration_stats: Any,
    mm_cache_stats: Any = None, engine_idx: int = 0,
) -> None:  # fmt: skip
    """Stand around `PrometheusStatLogger.record`."""
    record(logger, scheduler_stats, iteration_stats, mm_cache_stats, engine_idx)
    if scheduler_stats is not None and (stats := scheduler_stats.cudagraph_stats) is not None:
        _, took_vllms_path, cause = stats.runtime_mode.partition(_VLLM)
        labels = logger.per_engine_labelvalues[engine_idx]
        logger.plugin_steps.labels(*labels, "vllm" if took_vllms_path else "fast", cause).inc()
