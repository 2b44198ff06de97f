"""The host's side of a steady decode step: deciding that it is one, and collecting its tokens.

Both paths keep a request's state in vLLM's own tensors, so it may cross at any step.
"""

from typing import TYPE_CHECKING

import numpy as np
import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsTensors, ModelRunnerOutput

from vllm_plugin.worker.decode_graphs import DecodeGraphs
from vllm_plugin.worker.sampler import only_draws

if TYPE_CHECKING:
    from vllm_plugin.worker.model_runner import TritonModelRunner


class PendingTokens(AsyncModelRunnerOutput):
    def __init__(
        self, output: ModelRunnerOutput, tokens: np.ndarray, scores: LogprobsTensors | None
    ) -> None:
        self.model_runner_output, self._tokens, self._scores = output, tokens, scores
        self._ended = torch.Event(blocking=True)
        self._ended.record()

    def get_output(self) -> ModelRunnerOutput:
        self._ended.synchronize()
        output = self.model_runner_output
        output.sampled_token_ids = self._tokens[:, None].tolist()
        if self._scores is not None:
            output.logprobs = self._scores.tolists()
        return output

    def get_kv_connector_output(self) -> None:
        return None


class FastStep:
    def __init__(self, runner: "TritonModelRunner") -> None:
        self._runner, self.graphs = runner, DecodeGraphs(runner)
        self._needs_graphs = runner.cudagraph_manager.needs_capture()
        self._request_ids: list[str] = []  # those that the device has been given
        self._best = -1  # the most log-probabilities that one of them wants; -1 is none

    def try_step(self, step: SchedulerOutput) -> PendingTokens | None:
        """None leaves the step, untouched, to vLLM's path."""
        if step.scheduled_new_reqs:
            self._request_ids = []  # An id that comes back after preemption has another slot.
            return None
        request_ids = step.scheduled_cached_reqs.req_ids
        rows = len(request_ids)
        if not 0 < rows == step.total_num_scheduled_tokens or step.has_structured_output_requests:
            return None
        if request_ids != self._request_ids and not self._take_requests(step):
            return None

        runner = self._runner
        runner.finish_requests(step)
        runner.update_requests(step)
        (logits, sampled), tokens = self.graphs.run(rows)
        scores = None
        if self._best >= 0:
            scores = runner.sampler.score(logits[:rows], sampled[:rows], self._best)
            scores = scores.to_cpu_nonblocking()
        return PendingTokens(ModelRunnerOutput(self._request_ids), tokens, scores)

    def _take_requests(self, step: SchedulerOutput) -> bool:
        cached, runner = step.scheduled_cached_reqs, self._runner
        if self._needs_graphs and len(cached.req_ids) > max(self.graphs.sizes, default=0):
            return False
        requests = runner.req_states
        slots = np.array([requests.req_id_to_index[request] for request in cached.req_ids])
        in_prompt = requests.prefill_len.np[slots] > cached.num_computed_tokens
        if in_prompt.any() or not only_draws(runner.sampler, slots):
            return False
        self.graphs.set_requests(slots)
        self._request_ids = list(cached.req_ids)
        self._best = runner.sampler.sampling_states.max_num_logprobs(slots)
        return True
