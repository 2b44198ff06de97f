"""All refusals of one command line, or of one call of `LLM`, in one message."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_plugin.compat.model_quirks import settings_for_transformers
from vllm_plugin.compat.pacing import choose_scheduler
from vllm_plugin.compat.patches import IN_PROCESS_PATCHES, ROUTED_EXPERTS_PATCHES, apply_patches
from vllm_plugin.errors import RefusedError
from vllm_plugin.log import logger
from vllm_plugin.refusals.flags import DROP, SWITCHES, unsupported_in_compilation
from vllm_plugin.refusals.idle_flags import defaults_of_changed, flag_of, idle_flags, lifted_limits
from vllm_plugin.refusals.kernel_choices import drop_kernel_choices


def _without_quantisation(arguments: EngineArgs) -> EngineArgs:
    plain, overrides = copy.copy(arguments), arguments.hf_overrides
    plain.quantization = plain.quantization_config = None
    if not callable(overrides):
        plain.hf_overrides = {**(overrides or {}), "quantization_config": None}
    return plain


def _create_for_model(
    create: Callable[..., VllmConfig], arguments: EngineArgs, *args: Any, **kwargs: Any
) -> VllmConfig:
    """Create the config, for Transformers' code if vLLM's own class would not heed the model's."""
    again = copy.copy(arguments)
    config = create(arguments, *args, **kwargs)
    if settings := ", ".join(settings_for_transformers(config.model_config)):
        logger.info_once("The model is built by Transformers' code, because of %s", settings)
        again.model_impl = "transformers"
        again.pooler_config = config.model_config.pooler_config  # or it would pool the first token
        return create(again, *args, **kwargs)
    return config


def create_checked_config(
    create: Callable[..., VllmConfig], arguments: EngineArgs, *args: Any, **kwargs: Any
) -> VllmConfig:
    """Create the engine's config and name the flags that do nothing, or raise every refusal.

    vLLM stops at some refused flags, and at a refused quantisation, before the platform sees the
    rest. So those are taken out, and the config is made without them to learn what else is refused.
    """
    dropped = drop_kernel_choices(arguments)
    rest, idle = copy.copy(arguments), idle_flags(arguments)
    refusals = list(unsupported_in_compilation(arguments.compilation_config))
    for name, default in defaults_of_changed(arguments).items():
        if flag_of(name) in SWITCHES and getattr(arguments, name):
            refusals.append((flag_of(name), DROP))
            setattr(rest, name, default)
    attempts = [copy.copy(rest)] if refusals else []
    if not refusals:
        try:
            config = _create_for_model(create, arguments, *args, **kwargs)
        except RefusedError as error:
            refusals += error.refusals
        else:
            if dropped:
                logger.warning_once(
                    "vllm-triton-platform runs its own kernels, and not those that these pick: %s",
                    ", ".join(dropped),
                )
            if idle := idle + lifted_limits(rest, config):
                logger.warning_once("On vllm-triton-platform these do nothing: %s", ", ".join(idle))
            choose_scheduler(config, rest)
            if not envs.VLLM_ENABLE_V1_MULTIPROCESSING:
                apply_patches(IN_PROCESS_PATCHES)
            if config.aux_output_config.enabled:
                apply_patches(ROUTED_EXPERTS_PATCHES)
            return config
    for attempt in *attempts, _without_quantisation(rest):
        with contextlib.suppress(Exception):  # vLLM's own objections come once ours are met.
            try:
                create(attempt, *args, **kwargs)
            except RefusedError as error:
                refusals += error.refusals
    raise RefusedError(refusals)
