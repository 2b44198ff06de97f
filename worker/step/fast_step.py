"""The host's side of a steady decode step: deciding that it is one, and collecting its tokens.

Both paths keep a request's state in vLLM's own tensors, so it may cross at any step.
"""

import numpy as np
import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsTensors, ModelRunnerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.worker.step.graphs import DecodeGraphs
from vllm_plugin.worker.step.stages import STAGES


class PendingTokens(AsyncModelRunnerOutput):
    """The output of a step that may still be running."""

    def __init__(
        self, output: ModelRunnerOutput, tokens: np.ndarray, logprobs: LogprobsTensors | None
    ) -> None:
        self.model_runner_output, self._tokens, self._logprobs = output, tokens, logprobs
        self._ended = torch.Event(blocking=True)
        self._ended.record()

    def get_output(self) -> ModelRunnerOutput:
        self._ended.synchronize()
        output = self.model_runner_output
        output.sampled_token_ids = self._tokens[:, None].tolist()
        if self._logprobs is not None:
            output.logprobs = self._logprobs.tolists()
        return output

    def get_kv_connector_output(self) -> None:
        return None


class FastStep:
    """Takes the steps in which every request decodes one token and no stage objects."""

    def __init__(self, runner: GPUModelRunner) -> None:
        self._runner, self._stages = runner, [stage(runner) for stage in STAGES]
        self.graphs = DecodeGraphs(runner, self._stages)
        self._needs_graphs = runner.cudagraph_manager.needs_capture()
        self._request_ids: list[str] = []  # those that the device has been given
        self._num_logprobs = -1  # the most that one of them wants; -1 is none

    def try_step(self, step: SchedulerOutput) -> PendingTokens | None:
        """Start the step, or return None and leave it, untouched, to vLLM's path."""
        if step.scheduled_new_reqs:
            self._request_ids = []  # An id that comes back after preemption has another index.
            return None
        request_ids = step.scheduled_cached_reqs.req_ids
        rows = len(request_ids)
        has_other_work = step.has_structured_output_requests or step.encoder_input_updates
        if not 0 < rows == step.total_num_scheduled_tokens or has_other_work:
            return None
        if request_ids != self._request_ids and not self._take_requests(step):
            return None

        runner = self._runner
        runner.finish_requests(step)
        runner.free_states(step)
        runner.update_requests(step)
        (logits, sampled), tokens = self.graphs.run(rows)
        logprobs = None
        if self._num_logprobs >= 0:
            logprobs = runner.sampler.compute_logprobs(
                logits[:rows], sampled[:rows], self._num_logprobs
            )
            logprobs = logprobs.to_cpu_nonblocking()
        return PendingTokens(ModelRunnerOutput(self._request_ids), tokens, logprobs)

    def _take_requests(self, step: SchedulerOutput) -> bool:
        """Make the step's requests the present ones, if the fast step can serve them all."""
        cached, runner = step.scheduled_cached_reqs, self._runner
        if self._needs_graphs and len(cached.req_ids) > max(self.graphs.sizes, default=0):
            return False
        requests = runner.req_states
        indices = np.array([requests.req_id_to_index[request] for request in cached.req_ids])
        in_prompt = requests.prefill_len.np[indices] > cached.num_computed_tokens
        if in_prompt.any() or not all(stage.admits(indices) for stage in self._stages):
            return False
        self.graphs.set_requests(indices)
        self._request_ids = list(cached.req_ids)
        self._num_logprobs = runner.sampler.sampling_states.max_num_logprobs(indices)
        return True
