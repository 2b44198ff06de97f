"""A fast step that holds prompt tokens, beside any decodes.

The model's graph is the one that vLLM's path replays, so nothing more is captured. The few kernels
before it are launched one by one. So are the sampling stages, while the model runs: to them it is a
decode step of each request's last token, and an unfinished prompt is padding.
"""

import functools

import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.worker.step.graphs import DecodeGraphs
from vllm_plugin.worker.step.mixed_batch import MixedBatch
from vllm_plugin.worker.step.pending import Addition
from vllm_plugin.worker.step.prompt_logprobs import score_prompts
from vllm_plugin.worker.step.stage import Step


def find_cached(step: SchedulerOutput, runner: GPUModelRunner) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of a step's known requests, and the rows of those still in a prompt."""
    cached, states = step.scheduled_cached_reqs, runner.req_states
    indices = np.array([states.req_id_to_index[name] for name in cached.req_ids], np.int64)
    return indices, np.flatnonzero(states.prefill_len.np[indices] > cached.num_computed_tokens)


def _drop_tokens(rows: np.ndarray, output: ModelRunnerOutput) -> None:
    for row in rows.tolist():
        output.sampled_token_ids[row].clear()


class MixedSteps:
    def __init__(self, runner: GPUModelRunner, graphs: DecodeGraphs) -> None:
        self._runner, self._graphs = runner, graphs

    def _has_media(self, step: SchedulerOutput, prompts: list[str]) -> bool:
        if not self._runner.supports_mm_inputs:
            return False
        if any(each.mm_features for each in step.scheduled_new_reqs):
            return True
        return any(self._runner.encoder_cache.mm_features[name] for name in prompts)

    def obstacle(self, step: SchedulerOutput) -> str | None:
        """Name what leaves it to vLLM's path. The runner has not yet taken its new requests."""
        runner, cached = self._runner, step.scheduled_cached_reqs
        if runner.speculator is not None:
            return "a prompt, with drafts"
        indices, in_prompts = find_cached(step, runner)
        if self._has_media(step, [cached.req_ids[row] for row in in_prompts]):
            return "a prompt with images or audio"
        for stage in self._graphs.stages:
            if not stage.admits(indices) or (
                step.scheduled_new_reqs and not stage.admits_arrivals()
            ):
                return stage.objection
        return None

    def run(self, batch: MixedBatch, *, has_grammars: bool) -> list[Addition]:
        """Start what a decode step's first graph holds, and return what completes the output."""
        runner, graphs, requests = self._runner, self._graphs, batch.idx_mapping
        cascade, mode = runner.cascade.pays_beside_prompts(batch), batch.graph.cg_mode
        step = Step(requests, requests, cascade, mode, graphs.state)
        for stage in graphs.forward_stages:
            stage.run_mixed(step, batch)
        add_scores = score_prompts(runner, batch, step.hidden_states)
        graphs.state.num_computed.index_copy_(0, requests, batch.computed_until_sampled)

        sampled = batch.idx_mapping_np[batch.is_sampled]
        has_rules = has_grammars or bool(runner.sampler.needs_logits_processing[sampled].any())
        last = Step(batch.sampled_requests, batch.sampled_requests, cascade, mode, graphs.state)
        last.logits, last.positions = step.logits, batch.last_positions
        if has_rules:
            last.drafted = batch.input_ids[batch.logits_indices].long()
        graphs.run_from_logits(last, has_rules=has_rules)
        return [functools.partial(_drop_tokens, np.flatnonzero(~batch.is_sampled)), add_scores]
