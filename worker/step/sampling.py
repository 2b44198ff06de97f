"""The stage that samples."""

import numpy as np
import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.ops.sampling.rules import Grammars, apply_rules
from vllm_plugin.worker.rules import BUILT_IN_PROCESSORS
from vllm_plugin.worker.sampler import CustomProcessor, TritonSampler
from vllm_plugin.worker.step.stage import Stage, Step

# The rules write an fp32 copy of the logits, whose memory a graph keeps. So a large batch goes
# in parts of about this many logits.
_MOST_LOGITS = 1 << 25


class Sample(Stage):
    """Applies each request's rules, and samples by temperature, top-k, top-p and min-p."""

    objection = "a custom logits processor"

    def __init__(self, runner: GPUModelRunner) -> None:
        super().__init__(runner)
        # A multiple of 16 keeps every part's alignment, for which kernels are compiled.
        self._part = max(_MOST_LOGITS // (16 * self.width * runner.vocab_size), 1) * 16
        drafts_before = torch.arange(self.width, dtype=torch.int32, device=runner.device)
        self._drafts_before = drafts_before.repeat(runner.max_num_reqs)

    @staticmethod
    def claims(component: object) -> bool:
        return type(component) in (TritonSampler, CustomProcessor, *BUILT_IN_PROCESSORS)

    def admits(self, requests: np.ndarray) -> bool:
        processors = self.runner.sampler.custom_processors
        return not any(processor.acts_on[requests].any() for processor in processors)

    def admits_arrivals(self) -> bool:
        return not self.runner.sampler.custom_processors

    def _sample_part(self, step: Step, grammars: Grammars, first: int) -> torch.Tensor:
        sampler: TritonSampler = self.runner.sampler
        part = slice(first, first + self._part)
        rows = slice(part.start * self.width, part.stop * self.width)
        requests, token_requests = step.requests[part], step.token_requests[rows]
        inputs, positions = step.drafted[rows], step.positions[rows]
        grammars = grammars._replace(indices=grammars.indices[part])
        logits = apply_rules(
            step.logits[rows], sampler.rules.tables, grammars, requests, inputs, positions
        )
        sampler.rules.end_thinking(logits, requests, token_requests, inputs, self._drafts_before)
        return sampler.sample_logits(logits, token_requests, positions)

    def run(self, step: Step) -> None:
        if step.grammars is None:
            sample = self.runner.sampler.sample_logits
            step.sampled = sample(step.logits, step.token_requests, step.positions)
            return
        firsts = range(0, len(step.requests), self._part)
        parts = [self._sample_part(step, step.grammars, first) for first in firsts]
        step.sampled = torch.cat(parts) if len(parts) > 1 else parts[0]
