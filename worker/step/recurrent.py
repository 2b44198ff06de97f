"""The stages for the recurrent state of the gated delta net.

With drafts a layer keeps the state after each token. vLLM's model state knows which of those
stands, and moves it to its next block.
"""

from typing import Any

import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

from vllm_plugin.attention.recurrent.metadata import RecurrentMetadataBuilder
from vllm_plugin.worker.step.input_batch import as_input_batch
from vllm_plugin.worker.step.mixed_batch import MixedBatch
from vllm_plugin.worker.step.stage import Stage, Step


def _counts_drafts(state: Any) -> bool:
    if type(state) is not MambaHybridModelState:
        return False
    return state.vllm_config.speculative_config is not None and state.recoverssm is None


class PlanStates(Stage):
    """Tells each such layer from which block a request's state comes, and to which it goes."""

    def __init__(self, runner: GPUModelRunner) -> None:
        super().__init__(runner)
        self._has_drafts = torch.ones(runner.max_num_reqs, dtype=torch.bool, device=runner.device)

    @staticmethod
    def claims(component: object) -> bool:
        return type(component) is RecurrentMetadataBuilder

    def run(self, step: Step) -> None:
        runner, state = self.runner, self.runner.model_state
        if not _counts_drafts(state):
            self.plan_groups(step, RecurrentMetadataBuilder.plan)
            return
        tables = tuple(batch.block_table for batch in step.batches)
        batch = as_input_batch(step, step.requests, runner.max_model_len)
        state.preprocess_state(batch, tables, runner.kv_cache_config, step.state.num_computed)
        # Padding reads the last entry, and has no state to apply it to.
        accepted = state.num_accepted_tokens_gpu[step.requests]
        has_drafts = self._has_drafts[: len(accepted)]
        self.plan_groups(step, lambda builder, each: builder.plan(each, accepted, has_drafts))

    def run_mixed(self, step: Step, batch: MixedBatch) -> None:
        self.plan_groups(step, RecurrentMetadataBuilder.plan)


class KeepStates(Stage):
    """Records how many drafts stand, and saves the state that has filled a block."""

    @staticmethod
    def claims(component: object) -> bool:
        return _counts_drafts(component)

    def run(self, step: Step) -> None:
        if _counts_drafts(state := self.runner.model_state):
            num_sampled = step.verdict.num_sampled
            state.postprocess_state(step.requests, num_sampled, step.state.num_computed)
