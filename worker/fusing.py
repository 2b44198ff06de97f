"""Give a model its fused layers if the start-up check passes, and say why if it has none."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from vllm import envs
from vllm.config import set_current_vllm_config

from vllm_plugin.compat.model_quirks import returns_a_spent_residual
from vllm_plugin.errors import RefusedError
from vllm_plugin.fusions.parts import UnrecognisedError
from vllm_plugin.fusions.stack import Stack
from vllm_plugin.fusions.switch import UNFUSED
from vllm_plugin.log import logger
from vllm_plugin.worker.agreement import from_every_rank
from vllm_plugin.worker.fusion_check import TOKENS, FusionCheck


def _first_of_any_rank(attempt: Callable[[], list[str]]) -> str | None:
    """Run a part of the check on every rank of the layers, and return one problem, if any."""
    try:
        problems = attempt()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # If vLLM's own code is at fault, its first step raises it again.
        logger.debug("The check of the fused layers failed", exc_info=True)
        problems = [f"{error!r} in their start-up check"]
    return next(iter(from_every_rank(problems)), None)


def step_down(reason: UnrecognisedError) -> None:
    """Say why the layers keep vLLM's forward, or refuse the model if it needs them fused."""
    if envs.VLLM_BATCH_INVARIANT:
        what = f"VLLM_BATCH_INVARIANT=1 with layers that are not fused, because of {reason}"
        raise RefusedError([(what, "Unset it")])
    logger.info_once("The layers run on vLLM's slower forward, because of %s", str(reason))


@contextlib.contextmanager
def outside_a_step(runner: Any) -> Iterator[None]:
    """Set what a layer's forward needs of the runner: the config, and a batch without adapters."""
    with (
        torch.inference_mode(),
        set_current_vllm_config(runner.vllm_config),
        runner.maybe_select_dummy_loras(runner.lora_config, np.array([TOKENS])),
    ):
        yield


class Fusion:
    """A model's fusions before and after the check. Raises UnrecognisedError if it has none."""

    def __init__(self, model: nn.Module, config: Any, device: torch.device) -> None:
        self.stack = Stack(model, config)
        for layer in self.stack.layers:
            if returns_a_spent_residual(layer.module):
                name = type(layer.module).__name__
                raise UnrecognisedError(f"what their {name} returns")
        self.check = FusionCheck(model, self.stack, config, device)
        replaced = self.stack.forwards(self.stack.layers, copies_inputs=False)
        self._vllms_forwards = {module: module.forward for module in replaced}

    def _difference(self) -> str | None:
        return _first_of_any_rank(lambda: self.check.compare_layers(self._vllms_forwards))

    def _is_accepted(self, copies_inputs: bool) -> bool:
        def problems() -> list[str]:
            return [] if self.check.model_accepts(copies_inputs=copies_inputs) else ["differs"]

        return _first_of_any_rank(problems) is None

    def install(self) -> None:
        """Check the fused layers and put them in, or raise UnrecognisedError."""
        if difference := self._difference():
            raise UnrecognisedError(difference)
        copies_inputs = next(filter(self._is_accepted, (False, True)), None)
        if copies_inputs is None:
            raise UnrecognisedError("what the model does between them")
        self.stack.install(copies_inputs=copies_inputs)
        logger.info_once("The model's layers are fused, and give the results of vLLM's")

    def check_again(self) -> None:
        """Raise if the installed layers differ on new weights. CUDA graphs hold them by now."""
        if difference := self._difference():
            raise ValueError(
                f"With these weights the layers must not be fused, because of {difference}. "
                f"Restart with {UNFUSED}."
            )
