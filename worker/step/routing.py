"""Returning the experts that a fast step's tokens were routed to.

The layers write them to vLLM's buffer, inside a graph too. This hands them to vLLM's connector.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.worker.step.mixed_batch import MixedBatch
from vllm_plugin.worker.step.pending import Addition


class _Batch(NamedTuple):
    """What the connector reads of vLLM's `InputBatch`."""

    req_ids: list[str]
    query_start_loc_np: np.ndarray
    num_computed_tokens_np: np.ndarray


class RoutedExperts:
    _batch: _Batch | MixedBatch

    def __init__(self, runner: GPUModelRunner) -> None:
        self._runner, self._width = runner, runner.decode_query_len

    def begin(self, step: SchedulerOutput, mixed: MixedBatch | None) -> None:
        self._runner.aux_output_connector.begin_step(step.aux_output_connector_metadata)
        cached = step.scheduled_cached_reqs
        starts = np.arange(len(cached.req_ids) + 1) * self._width
        self._batch = mixed or _Batch(cached.req_ids, starts, np.array(cached.num_computed_tokens))

    def copy_to_host(self) -> list[Addition]:
        """Start the copy, and return what adds it to the output. Only one rank has anything."""
        pending = self._runner.aux_output_connector.prepare_output(self._batch)
        if pending is None:
            return []
        sampled, rejected = np.zeros((2, len(self._batch.req_ids)), np.int32)
        pending.enqueue_cpu_copy(sampled, rejected)
        return [functools.partial(self._add, pending)]

    def _add(self, pending: Any, output: ModelRunnerOutput) -> None:
        pending.num_sampled[:] = [len(tokens) for tokens in output.sampled_token_ids]
        # An unfinished prompt has no token, and rejects none.
        pending.num_rejected[:] = (self._width - pending.num_sampled) % self._width
        output.aux_output_connector_output = pending.process_output()
