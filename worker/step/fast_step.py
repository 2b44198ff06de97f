"""The host's side of the fast step: deciding that a step takes it, and collecting its tokens.

Both paths keep a request's state in vLLM's own tensors, so it may cross at any step.
"""

from typing import NamedTuple

import torch
from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.config import CUDAGraphMode
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsTensors, ModelRunnerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.compat.runner import mark_table_rows_written
from vllm_plugin.metrics import graph_stats, with_path
from vllm_plugin.worker.sampler import LogprobsWanted
from vllm_plugin.worker.step.graphs import DecodeGraphs, Outputs
from vllm_plugin.worker.step.mixed import MixedSteps, find_cached
from vllm_plugin.worker.step.mixed_batch import MixedBatch, lay_out
from vllm_plugin.worker.step.pending import Addition, PendingTokens
from vllm_plugin.worker.step.routing import RoutedExperts
from vllm_plugin.worker.step.transfers import Transfers

_PROMPT = "a prompt"  # what keeps a step from being a decode step, and makes it a mixed one


class _Requests(NamedTuple):
    """The requests of the present step. vLLM's handler of drafts reads these names."""

    req_ids: list[str]
    has_structured_output_reqs: bool


class _Started(NamedTuple):
    """What `start` leaves to `finish`."""

    stats: CUDAGraphStat
    additions: list[Addition]


class FastStep:
    """Takes the steps to which no stage objects. With drafts, all requests must decode in full."""

    def __init__(self, runner: GPUModelRunner) -> None:
        self._runner, self.graphs = runner, DecodeGraphs(runner)
        self._mixed_steps = MixedSteps(runner, self.graphs)
        self._is_mixed = False  # whether the newest step, on either path, holds prompt tokens
        self._needs_graphs = runner.cudagraph_manager.needs_capture()
        self._requests = _Requests([], False)
        self._logprobs: LogprobsWanted | None = None
        self._started = _Started(graph_stats(0), [])
        returns_routing = runner.vllm_config.aux_output_config.enabled
        self._routing = RoutedExperts(runner) if returns_routing else None
        self._transfers = Transfers(runner) if runner.vllm_config.kv_transfer_config else None

    def obstacle(self, step: SchedulerOutput) -> str | None:
        """Name what leaves a step to vLLM's path. If there is nothing, `start` must follow."""
        # An id that comes back after preemption has another index.
        if step.scheduled_new_reqs or self._is_mixed:
            self._requests = _Requests([], False)
        if not step.total_num_scheduled_tokens:
            return "no tokens"
        if self._transfers is not None and step.has_sync_kv_loads:
            return "a load into the KV cache"
        cause = _PROMPT if step.scheduled_new_reqs else self._obstacle_to_decoding(step)
        self._is_mixed = cause == _PROMPT
        return self._mixed_steps.obstacle(step) if self._is_mixed else cause

    def _obstacle_to_decoding(self, step: SchedulerOutput) -> str | None:
        cached, width = step.scheduled_cached_reqs, self.graphs.width
        requests = _Requests(cached.req_ids, step.has_structured_output_requests)
        is_new = requests != self._requests or any(stage.is_stale() for stage in self.graphs.stages)
        if is_new and (cause := self._take_requests(step)):
            return cause
        is_uniform = step.total_num_scheduled_tokens == width * len(cached.req_ids)
        if width == 1:
            return None if is_uniform else _PROMPT
        if not is_uniform or step.num_spec_tokens_to_schedule != width - 1:
            return "fewer drafts than configured"
        # A graph keeps the limit that it was captured with, which vLLM may have lowered since.
        if max(cached.num_computed_tokens) + 2 * width >= self._runner.max_model_len:
            return "drafts at the end of the context"
        return None

    def _take_requests(self, step: SchedulerOutput) -> str | None:
        """Make the step's requests the present ones, or name what keeps the fast step from them."""
        cached, graphs, sampler = step.scheduled_cached_reqs, self.graphs, self._runner.sampler
        indices, in_prompts = find_cached(step, self._runner)
        if len(in_prompts):
            return _PROMPT
        if len(indices) > (
            max(graphs.sizes, default=0) if self._needs_graphs else graphs.most_rows
        ):
            return "more requests than the largest graph"
        for stage in graphs.stages:
            if not stage.admits(indices):
                return stage.objection
        has_grammars = step.has_structured_output_requests
        has_rules = has_grammars or bool(sampler.needs_logits_processing[indices].any())
        graphs.set_requests(indices, has_rules=has_rules)
        self._requests = _Requests(list(cached.req_ids), has_grammars)
        self._logprobs = sampler.logprobs_wanted(indices)
        return None

    @torch.inference_mode()
    def start(self, step: SchedulerOutput) -> None:
        """Start the forward pass, and for plain requests all of the step."""
        runner, transfers = self._runner, self._transfers
        if transfers is not None:
            transfers.before_updates(step)
        runner.draft_tokens_handler.begin_step(step)
        runner.finish_requests(step)
        runner.free_states(step)
        runner.add_requests(step)
        runner.update_requests(step)
        for name, inputs in step.encoder_input_updates.items():  # It frees encoded images' pixels.
            runner.encoder_cache.update_encoder_inputs(name, inputs)
        runner.block_tables.apply_staged_writes()
        mixed = lay_out(step, runner) if self._is_mixed else None
        if self._routing is not None:
            self._routing.begin(step, mixed)
        if transfers is not None:
            transfers.before_forward(step)
        if mixed is None:
            self._started = self._start_decoding()
        else:
            self._started = self._start_mixed(mixed, step.has_structured_output_requests)
        if transfers is not None:
            transfers.after_forward()

    def _start_decoding(self) -> _Started:
        graphs, rows = self.graphs, len(self._requests.req_ids)
        padded = graphs.run(rows)
        mark_table_rows_written(self._runner, padded)
        mode = CUDAGraphMode.FULL if graphs.sizes else CUDAGraphMode.NONE
        return _Started(graph_stats(rows * graphs.width, (padded - rows) * graphs.width, mode), [])

    def _start_mixed(self, batch: MixedBatch, has_grammars: bool) -> _Started:
        additions = self._mixed_steps.run(batch, has_grammars=has_grammars)
        mark_table_rows_written(self._runner, batch.num_reqs)
        self._requests = _Requests(batch.req_ids, has_grammars)
        self._logprobs = self._runner.sampler.logprobs_wanted(batch.idx_mapping_np)
        padding = batch.num_tokens_after_padding - batch.num_tokens
        return _Started(graph_stats(batch.num_tokens, padding, batch.graph.cg_mode), additions)

    @torch.inference_mode()
    def finish(self, grammar_output: GrammarOutput | None) -> AsyncModelRunnerOutput:
        """Start what had to wait for the grammars' masks."""
        graphs, (request_ids, has_grammars) = self.graphs, self._requests
        if grammar_output is not None and not has_grammars:
            raise RuntimeError("a grammar mask came for a step that was announced without one")
        graphs.grammars.write(grammar_output, request_ids)
        rows, width = len(request_ids), graphs.width
        outputs = graphs.finish(rows)
        logprobs = self._compute_logprobs(outputs, rows * width)
        if width > 1:
            drafts = self._runner.req_states.draft_tokens
            # Only grammars need the drafts' ids on the host; otherwise vLLM reads their number.
            drafts = drafts[outputs.requests[: rows * width : width]] if has_grammars else drafts
            self._runner.draft_tokens_handler.set_draft_tokens(self._requests, drafts)
        stats, additions = self._started
        output = ModelRunnerOutput(request_ids, cudagraph_stats=with_path(stats, None))
        if self._routing is not None:
            additions += self._routing.copy_to_host()
        if self._transfers is None:
            return PendingTokens(output, outputs.on_host, logprobs, additions)
        additions += self._transfers.later_results()
        return self._transfers.after_step(
            PendingTokens(output, outputs.on_host, logprobs, additions)
        )

    def _compute_logprobs(self, outputs: Outputs, rows: int) -> LogprobsTensors | None:
        if self._logprobs is None:
            return None
        given = outputs.logits[:rows], outputs.sampled[:rows], outputs.requests[:rows]
        logprobs = self._runner.sampler.logprobs_for(*given, self._logprobs)
        return logprobs.to_cpu_nonblocking()
