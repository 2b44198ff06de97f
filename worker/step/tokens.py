"""The stages that read each request's last token and its drafts, and append its new tokens."""

import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from vllm_plugin.ops.sampling.drafts import accept_drafts
from vllm_plugin.ops.step.decode_state import begin_decode, end_decode
from vllm_plugin.worker.step.mixed_batch import MixedBatch
from vllm_plugin.worker.step.stage import Stage, Step
from vllm_plugin.worker.verification import TritonRejectionSampler


class ReadTokens(Stage):
    """Gives each request its tokens, their positions and its length."""

    def __init__(self, runner: GPUModelRunner) -> None:
        super().__init__(runner)
        requests, device = runner.max_num_reqs, runner.device
        self._tokens, self._positions = (
            torch.zeros(requests * self.width, dtype=torch.int64, device=device) for _ in range(2)
        )
        self._seq_lens = torch.zeros(requests, dtype=torch.int32, device=device)
        self._starts = torch.arange(requests + 1, dtype=torch.int32, device=device) * self.width

    @staticmethod
    def claims(component: object) -> bool:
        return type(component) is DefaultModelState

    def run(self, step: Step) -> None:
        rows, tokens = len(step.requests), len(step.token_requests)
        step.drafted, step.positions = self._tokens[:tokens], self._positions[:tokens]
        step.query_starts, step.seq_lens = self._starts[: rows + 1], self._seq_lens[:rows]
        begin_decode(step.state, step.requests, step.drafted, step.positions, step.seq_lens)
        step.tokens = step.drafted if self.width == 1 else step.drafted.clamp(min=0)

    def run_mixed(self, step: Step, batch: MixedBatch) -> None:
        step.tokens, step.positions = batch.input_ids, batch.positions
        step.query_starts, step.seq_lens = batch.query_start_loc, batch.seq_lens


class AppendTokens(Stage):
    """Verifies drafts, appends the tokens that stand, and writes those to pinned host memory."""

    @staticmethod
    def claims(component: object) -> bool:
        return type(component) is TritonRejectionSampler

    def run(self, step: Step) -> None:
        tokens = step.sampled
        if self.width > 1:
            step.verdict = accept_drafts(tokens, step.drafted, step.query_starts, self.width)
            tokens = step.verdict.tokens
        # Only penalties read the counts, and a request that has one always takes the rules.
        counts = self.runner.sampler.rules.tables.penalties.output_counts
        end_decode(step.state, step.requests, tokens, None if step.grammars is None else counts)
