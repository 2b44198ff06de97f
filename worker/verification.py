"""Checking greedy requests' drafts in a few launches.

vLLM's rejection sampler takes a dozen, and at small batches a step waits for the host to make them.
"""

from typing import Any

import torch
from vllm.config import SpeculativeConfig
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from vllm_plugin.worker.sampler import TritonSampler, needs_only_sampling


def accept_matches(logits: torch.Tensor, inputs: torch.Tensor) -> SamplerOutput:
    """Accept drafts up to the first that is not the best token.

    `inputs` has a row for each request: its last token, then its drafts.
    """
    best = logits.argmax(1).view(inputs.shape)
    matches = best[:, :-1] == inputs[:, 1:]
    accepted = matches.cumprod(1, dtype=torch.int32).sum(1, dtype=torch.int32)
    return SamplerOutput(best, None, None, accepted + 1, matches.shape[1] - accepted)


class TritonRejectionSampler(RejectionSampler):
    @staticmethod
    def can_replace(replaced: Any, speculation: SpeculativeConfig) -> bool:
        return (
            type(replaced) is RejectionSampler
            and speculation.rejection_sample_method == "standard"
            and not speculation.enable_adaptive_verification
            and TritonSampler.can_replace(replaced.sampler)
            and not replaced.sampler.compute_nans
        )

    def __init__(self, replaced: RejectionSampler) -> None:
        self.__dict__.update(vars(replaced))

    def _is_greedy_decode(self, logits: torch.Tensor, batch: InputBatch) -> bool:
        """Tell whether every request is greedy, has all of its drafts and wants only tokens."""
        requests, states = batch.idx_mapping_np, self.sampler.sampling_states
        tokens = batch.num_reqs * (1 + self.num_speculative_steps)
        return (
            len(logits) == batch.num_tokens == tokens
            and not (batch.has_prefill or batch.has_structured_output_reqs)
            and not states.temperature.np[requests].any()
            and states.max_num_logprobs(requests) < 0
            and needs_only_sampling(self.sampler, requests)
        )

    def __call__(
        self, logits: torch.Tensor, input_batch: InputBatch, *args: Any, **kwargs: Any
    ) -> SamplerOutput:
        if not self._is_greedy_decode(logits, input_batch):
            return super().__call__(logits, input_batch, *args, **kwargs)
        inputs = input_batch.input_ids[: len(logits)]
        return accept_matches(logits, inputs.view(input_batch.num_reqs, -1))
