"""Whether an engine paces its prompts, and with steps of which size."""

import dataclasses
import logging
from typing import Any

import torch
from vllm import envs
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

from vllm_plugin.compat import optimisations
from vllm_plugin.compat.graph_sizes import prompts_fit_one_graph
from vllm_plugin.compat.untested import turned_off
from vllm_plugin.compat.weight_costs import estimate_weights
from vllm_plugin.errors import UnsupportedError
from vllm_plugin.log import logger
from vllm_plugin.pacing import CARDS, SWITCH, Pace, step_tokens

_SCHEDULERS = {
    False: "vllm_plugin.compat.scheduler.PacedScheduler",
    True: "vllm_plugin.compat.scheduler.AsyncPacedScheduler",
}


class NotPacedError(Exception):
    """Its message is the cause."""


def _stop_at_first(causes: dict[str, Any]) -> None:
    for cause, applies in causes.items():
        if applies:
            raise NotPacedError(cause)


def _asked(config: VllmConfig) -> dict[str, int] | None:
    """Return the fields of `Pace` that the user gave, or None if pacing is switched off."""
    options = config.additional_config
    asked = options.get(SWITCH, True) if isinstance(options, dict) else False
    if isinstance(asked, bool):
        return {} if asked else None
    fields = [field.name for field in dataclasses.fields(Pace)]
    if not isinstance(asked, dict) or asked.keys() - fields:
        raise UnsupportedError(
            f"{SWITCH} in --additional-config is {asked!r}. "
            f"Give false, or an object with any of {', '.join(fields)}."
        )
    Pace(**{"step_tokens": 1} | asked)  # A wrong value is an error even where nothing is paced.
    return asked


def _check_it_can_be_paced(config: VllmConfig) -> None:
    model, scheduler = config.model_config, config.scheduler_config
    _stop_at_first(
        {
            "another scheduler": scheduler.scheduler_cls not in (None, *_SCHEDULERS.values()),
            "a model without decode steps": model.runner_type != "generate" or model.is_diffusion,
            "chunked prefill being off": not scheduler.enable_chunked_prefill,
            "pipeline parallelism": config.parallel_config.pipeline_parallel_size > 1,
        }
    )


def _has_one_graph_prompt_steps(config: VllmConfig) -> bool:
    """Otherwise each chunk waits for Python, and pacing would cost more than it saves."""
    compilation = config.compilation_config
    return (
        compilation.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE
        and bool(compilation.prefill_cudagraph_capture_token_sizes)
        and prompts_fit_one_graph(config.model_config)
        and optimisations.PROMPT_GRAPHS not in turned_off()
    )


def _estimate_step_tokens(config: VllmConfig, given: EngineArgs, name: str | None) -> int:
    model, parallel = config.model_config, config.parallel_config
    unknown = "a device whose speeds are not known" + (f" ({name})" if name else "")
    _stop_at_first(
        {
            "--max-num-batched-tokens": given.max_num_batched_tokens,
            "--max-num-scheduled-tokens": given.max_num_scheduled_tokens,
            "--long-prefill-token-threshold": given.long_prefill_token_threshold,
            unknown: name not in CARDS,
            "steps with a prompt that are not one graph": not _has_one_graph_prompt_steps(config),
            # Their steps are in lockstep, so each would wait for the largest chunk.
            "data-parallel experts": parallel.data_parallel_size > 1 and model.is_moe,
            "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        }
    )
    weights = estimate_weights(model, parallel.tensor_parallel_size)
    if weights is None or model.dtype == torch.float32:
        raise NotPacedError("weights whose matmuls' speed is not known")
    tokens = step_tokens(CARDS[str(name)], weights)
    sizes: list[int] = config.compilation_config.prefill_cudagraph_capture_token_sizes
    if tokens > max(sizes):
        raise NotPacedError(f"steps of {tokens} tokens, which this model needs and no graph holds")
    return min(size for size in sizes if size >= tokens)


def pace_on(device_name: str | None, config: VllmConfig, given: EngineArgs) -> Pace:
    """Return the pace of a finished config on that device, or raise NotPacedError.

    `given` must be as the user gave it: vLLM writes its default budget into the one that it reads.
    """
    if (asked := _asked(config)) is None:
        raise NotPacedError("--additional-config")
    _check_it_can_be_paced(config)
    if "step_tokens" not in asked:
        asked = asked | {"step_tokens": _estimate_step_tokens(config, given, device_name)}
    return Pace(**asked)


def choose_scheduler(config: VllmConfig, given: EngineArgs) -> None:
    """Name the paced scheduler in a finished config, or log why not."""
    try:
        pace = pace_on(current_platform.get_device_name(), config, given)
    except NotPacedError as cause:
        logger.info_once("Prompts are not paced, because of %s", str(cause))
        return
    logger.info_once("Prompts are paced: they join decodes in steps of %d tokens", pace.step_tokens)
    config.additional_config = config.additional_config | {SWITCH: dataclasses.asdict(pace)}
    scheduler = config.scheduler_config
    scheduler.scheduler_cls = _SCHEDULERS[bool(scheduler.async_scheduling)]


def hide_custom_scheduler_warning() -> None:
    """vLLM warns that a scheduler of another package may be slow or break. These are tested."""

    def is_about_another(record: logging.LogRecord) -> bool:
        return record.args not in [(name,) for name in _SCHEDULERS.values()]

    logging.getLogger("vllm.config.scheduler").addFilter(is_about_another)
