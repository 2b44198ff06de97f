"""A KV connector's calls around a fast step.

A graph makes none of its calls for each layer, so only connectors that ignore those are admitted.
"""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.worker.step.pending import Addition


class Transfers:
    def __init__(self, runner: GPUModelRunner) -> None:
        self._runner = runner
        self._finished: set[str] = set()

    @property
    def _connector(self) -> Any:
        """With an extensible cache, the runner gets its connector only after the warm-up."""
        return self._runner.kv_connector

    def before_updates(self, step: SchedulerOutput) -> None:
        """Wait for the transfers that read blocks which this step may zero or write."""
        self._connector.handle_preemptions(step)

    def before_forward(self, step: SchedulerOutput) -> None:
        self._finished = step.finished_req_ids
        self._connector.pre_forward(step)

    def after_forward(self) -> None:
        self._connector.finish_forward()

    def later_results(self) -> list[Addition]:
        """Return what adds to the output those transfers that end while the step runs."""
        take = self._connector.transfer_results_taker()
        return [] if take is None else [take]

    def after_step(self, pending: AsyncModelRunnerOutput) -> AsyncModelRunnerOutput:
        """Start the loads and saves, once all of the step's writes to the cache are launched."""
        output = pending.model_runner_output
        output.kv_connector_output = self._connector.post_forward(self._finished)
        return self._connector.add_kv_checksums(pending)
