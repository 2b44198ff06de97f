"""The stage for M-RoPE, whose positions fall behind the token count at each image."""

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.mm.rope import RopeState
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.worker.step.mixed_batch import MixedBatch
from vllm_plugin.worker.step.stage import Stage, Step


class ShiftPositions(Stage):
    """Adds each request's shift. After its prompt, a token has one position on all axes."""

    def __init__(self, runner: GPUModelRunner) -> None:
        super().__init__(runner)
        self._state = runner.model_state.rope_state
        tokens = runner.max_num_reqs * self.width
        self._shifts = torch.zeros(tokens, dtype=torch.int64, device=runner.device)

    @staticmethod
    def claims(component: object) -> bool:
        return type(component) is RopeState

    def set_requests(self, requests: np.ndarray) -> None:
        if self._state is not None:
            shifts = np.zeros(len(self._shifts), np.int64)
            given = self._state.prefill_delta.np[requests].repeat(self.width)
            shifts[: len(given)] = given
            async_tensor_h2d(shifts, out=self._shifts)

    def run(self, step: Step) -> None:
        step.rotary_positions = step.positions
        if self._state is not None:
            shifted = step.positions + self._shifts[: len(step.positions)]
            step.rotary_positions = shifted.expand(self._state.num_dims, -1)

    def run_mixed(self, step: Step, batch: MixedBatch) -> None:
        """A prompt's positions are the model's to give, so they come from vLLM's table of them."""
        inputs = self.runner.model_state.prepare_inputs(batch, self.runner.req_states)
        step.rotary_positions = inputs.get("positions", step.positions)
