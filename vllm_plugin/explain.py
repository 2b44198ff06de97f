"""`vllm-plugin explain`: take a start as far as it goes without weights and without a device.

The process runs on the interpreter target, so it touches no device. To answer for one, its platform
poses as that device's while vLLM makes the config.
"""

import argparse
import contextlib
import copy
import os
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pydantic
from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

from vllm_plugin.compat.devices import device_patches
from vllm_plugin.compat.pacing import NotPacedError, pace_on
from vllm_plugin.compat.patches import EXPLAIN_PATCHES, apply_patches
from vllm_plugin.errors import USE_STOCK, RefusedError, UnsupportedError
from vllm_plugin.explanation import Explanation, Ignored, Obstacle, Pacing
from vllm_plugin.log import logger
from vllm_plugin.pacing import CARDS
from vllm_plugin.refusals.idle_flags import idle_flags, lifted_limits
from vllm_plugin.refusals.kernel_choices import drop_kernel_choices
from vllm_plugin.serve_arguments import (
    check_server_flags,
    engine_arguments,
    engine_config,
    parse_serve_line,
)
from vllm_plugin.targets.accelerator import Accelerator, Cpu, Cuda
from vllm_plugin.targets.selection import start_kernels
from vllm_plugin.targets.target import Target
from vllm_plugin.variables import TORCH_OPS_VARIABLE

_DEVICES = {"cuda": "gpu", "cpu": "interpreter"}
_FILE_READERS = ("vllm.transformers_utils.", "vllm.tokenizers.")
_OBJECTIONS = (ValueError, TypeError, KeyError, AssertionError, NotImplementedError, ImportError)


@contextlib.contextmanager
def _posing_as(accelerator: Accelerator) -> Iterator[None]:
    before = current_platform.accelerator
    current_platform.drive(accelerator)
    try:
        yield
    finally:
        current_platform.drive(before)


def inspect_in_this_process(in_a_subprocess: object, inspect: Callable[[], Any]) -> Any:
    with _posing_as(Cpu()):  # A model's module may query the GPU as it is imported.
        return inspect()


def _unwrapped(error: Exception) -> list[Exception]:
    """Return the errors that pydantic has gathered while it validated one of vLLM's configs."""
    if not isinstance(error, pydantic.ValidationError):
        return [error]
    return [
        each.get("ctx", {}).get("error")
        or ValueError(f"{'.'.join(map(str, each['loc']))}: {each['msg']}")
        for each in error.errors()
    ]


def _is_objection(error: Exception) -> bool:
    """Tell whether vLLM rejects a setting. A missing file or a meta tensor says nothing of that."""
    modules = (frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(error.__traceback__))
    if any(module.startswith(_FILE_READERS) for module in modules):
        return False
    return isinstance(error, _OBJECTIONS) and not re.search(r"\bmeta\b(?!-)", str(error), re.I)


def _refusals(error: UnsupportedError) -> list[Obstacle]:
    if isinstance(error, RefusedError):
        return [Obstacle(*refusal) for refusal in error.refusals]
    text = str(error).removeprefix("vllm-triton-platform does not support ")
    cause, _, remedy = text.removesuffix(f", or {USE_STOCK}.").rpartition(". ")
    return [Obstacle(cause, remedy) if cause else Obstacle(remedy)]


def _objection(error: Exception) -> Obstacle:
    """Word an error of vLLM's. A bare assertion has only its line to show."""
    text = str(error.args[0] if isinstance(error, KeyError) else error).strip()
    if not text:
        text = f"{type(error).__name__} at `{traceback.extract_tb(error.__traceback__)[-1].line}`"
    return Obstacle(f"vLLM: {text}")


@contextlib.contextmanager
def _noting_errors(found: Explanation, part: str) -> Iterator[None]:
    """Run a part of the start. What stops it is a refusal, or else leaves that part unchecked."""
    try:
        yield
    except UnsupportedError as refusal:
        found.refusals += _refusals(refusal)
    except Exception as raised:
        logger.debug("The check of %s stopped", part, exc_info=True)
        for error in _unwrapped(raised):
            if _is_objection(error):
                found.refusals.append(_objection(error))
            else:
                found.unchecked.append(f"{part}: {str(error).strip() or repr(error)}")


def _pacing(config: VllmConfig, given: EngineArgs, device: str) -> list[Pacing]:
    """List the pace on each GPU whose speeds are known, where it differs, and then on any other."""

    def on(card: str | None) -> Pacing:
        try:
            return Pacing(card, step_tokens=pace_on(card, config, given).step_tokens)
        except NotPacedError as cause:
            return Pacing(card, cause=str(cause))

    elsewhere, known = on(None), map(on, CARDS if device == "gpu" else ())
    return [*(each for each in known if str(each) != str(elsewhere)), elsewhere]


def _configure(parsed: argparse.Namespace, found: Explanation) -> VllmConfig:
    parsed.reasoning_parser, parsed.reasoning_config = "", None  # They need the tokenizer.
    arguments = engine_arguments(parsed)
    found.ignored += [
        *(Ignored(flag, "the plugin's kernels run") for flag in drop_kernel_choices(arguments)),
        *(Ignored(flag, "it does nothing here") for flag in idle_flags(arguments)),
    ]
    given = copy.copy(arguments)
    config = engine_config(arguments, headless=parsed.headless)
    found.ignored += [
        Ignored(f, "an input must fit one step") for f in lifted_limits(given, config)
    ]
    found.pacing = _pacing(config, given, found.device)
    config.model_config.skip_tokenizer_init = parsed.skip_tokenizer_init  # Some models read it.
    return config


def _left_to_the_start(config: VllmConfig, found: Explanation) -> Iterator[str]:
    yield "whether the checkpoint's tensors match the config"
    yield "whether the weights and the KV cache fit the memory"
    if found.layers is not None and found.layers.name == "fused":
        yield "whether the fused layers give vLLM's results on the real weights"
    if config.speculative_config is not None:
        yield "the drafter, beyond its config"
    yield "the tokenizer, and the machine, which `vllm-plugin doctor` checks"


def _accelerator_of(vendor: Target | None, requested: str) -> Accelerator:
    """Return the device to answer for. The ops that its target has on torch become this one's."""
    if vendor is None:
        return Cpu() if requested == "interpreter" else Cuda()
    os.environ[TORCH_OPS_VARIABLE] = ",".join(vendor.torch_ops)
    vendor.load_accelerator()
    return vendor.accelerator


def explain(words: Sequence[str], requested: str, vendor: Target | None) -> Explanation:
    """Explain a command line of `vllm serve`. A process can do so once.

    `requested` is the target that the user asked for, and `vendor` the one that it finds here.
    """
    config, pose = None, _accelerator_of(vendor, requested)
    target, device = start_kernels(tuned=False)
    apply_patches(EXPLAIN_PATCHES)
    parsed = parse_serve_line(words)
    found = Explanation(parsed.model, _DEVICES.get(pose.device_type, pose.device_type))
    found.torch_ops += target.torch_ops
    if parsed.config is not None:
        found.ignored.append(Ignored(f"--config={parsed.config}", "vLLM needs a space for the ="))
    with _noting_errors(found, "the server's flags"):
        check_server_flags(parsed)
    with _noting_errors(found, "the config"), _posing_as(pose):
        config = _configure(parsed, found)
    if config is not None:
        from vllm_plugin.worker.tiers import predict_tiers

        apply_patches(device_patches(target.accelerator))
        found.architecture = config.model_config.architecture
        with _noting_errors(found, "the model's layers"):
            found.layers, found.steps = predict_tiers(config, target.configure_kernels(device))

    if found.refusals:
        found.starts = False
        if found.layers is None:
            found.unchecked.append("what a start meets after these refusals, and the tiers")
    elif config is not None and not found.unchecked:
        found.starts = True
        found.unchecked += _left_to_the_start(config, found)
    return found
