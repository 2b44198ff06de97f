"""The first and last stage: reading each request's last token, and appending its new one."""

import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from vllm_plugin.ops.step.decode_state import begin_decode, end_decode
from vllm_plugin.worker.step.stage import Stage, Step


class ReadTokens(Stage):
    """Gives each row its token, its position and its length."""

    def __init__(self, runner: GPUModelRunner) -> None:
        super().__init__(runner)
        self._tokens, self._positions, self._seq_lens = (
            torch.zeros(runner.max_num_reqs, dtype=dtype, device=runner.device)
            for dtype in (torch.int64, torch.int64, torch.int32)
        )

    @staticmethod
    def claims(component: object) -> bool:
        return type(component) is DefaultModelState

    def run(self, step: Step) -> None:
        rows = len(step.requests)
        step.tokens, step.positions = self._tokens[:rows], self._positions[:rows]
        step.seq_lens = self._seq_lens[:rows]
        begin_decode(step.state, step.requests, step.tokens, step.positions, step.seq_lens)


class AppendTokens(Stage):
    """Appends the sampled tokens to their requests, and writes them to pinned host memory."""

    def run(self, step: Step) -> None:
        end_decode(step.state, step.requests, step.sampled)
