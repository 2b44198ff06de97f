"""The stage that samples."""

import numpy as np
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from vllm_plugin.worker.sampler import TritonSampler, needs_only_sampling
from vllm_plugin.worker.step.stage import Stage, Step


class Sample(Stage):
    """Samples a token from each row of logits, by temperature, top-k, top-p and min-p."""

    @staticmethod
    def claims(component: object) -> bool:
        # Any logits processor says which requests it acts on, and `admits` turns those away.
        return type(component) is TritonSampler or isinstance(component, LogitsProcessor)

    def admits(self, requests: np.ndarray) -> bool:
        return needs_only_sampling(self.runner.sampler, requests)

    def run(self, step: Step) -> None:
        step.sampled = self.runner.sampler.sample_logits(step.logits, step.requests, step.positions)
