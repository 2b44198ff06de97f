"""Verification of drafts on vLLM's path, which gives the same tokens as the fast step's."""

from typing import Any

import numpy as np
import torch
from vllm.config import SpeculativeConfig
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from vllm_plugin.compat.step_limits import has_plain_verification
from vllm_plugin.ops.sampling.drafts import accept_drafts
from vllm_plugin.worker.sampler import TritonSampler


def _aligned(part: torch.Tensor) -> torch.Tensor:
    """vLLM verifies a large batch in slices, and kernels are compiled for aligned tensors."""
    return part.clone() if part.data_ptr() % 16 else part


class TritonRejectionSampler(RejectionSampler):
    """Samples at every position with our sampler, and accepts drafts while they match."""

    sampler: TritonSampler

    @staticmethod
    def can_replace(replaced: Any, speculation: SpeculativeConfig) -> bool:
        return type(replaced) is RejectionSampler and has_plain_verification(speculation)

    def __init__(self, replaced: RejectionSampler, sampler: TritonSampler) -> None:
        self.__dict__.update(vars(replaced))
        self.sampler = sampler
        self._sampled: list[torch.Tensor] = []  # for each row of the slices so far

    def _verify(
        self,
        logits: torch.Tensor,
        draft_logits: Any,
        draft_sampled: torch.Tensor,
        pos: torch.Tensor,
        cu_num_logits: torch.Tensor,
        idx_mapping: torch.Tensor,
        idx_mapping_np: np.ndarray,
        expanded_idx_mapping: torch.Tensor,
        expanded_local_pos: torch.Tensor,
        seq_lens_upper_bound_np: np.ndarray,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        sampled, processed = self.sampler.sample(
            logits, _aligned(expanded_idx_mapping), _aligned(idx_mapping), idx_mapping_np,
            _aligned(pos), _aligned(draft_sampled), _aligned(expanded_local_pos),
            seq_lens_upper_bound_np,
        )  # fmt: skip
        self._sampled.append(sampled)
        width = 1 + self.num_speculative_steps
        verdict = accept_drafts(sampled, draft_sampled, cu_num_logits, width)
        return processed, verdict.tokens, verdict.num_sampled

    def __call__(
        self, logits: torch.Tensor, input_batch: InputBatch, *args: Any, **kwargs: Any
    ) -> SamplerOutput:
        self._sampled = []
        output = super().__call__(logits, input_batch, *args, **kwargs)
        if wanted := self.sampler.logprobs_wanted(input_batch.idx_mapping_np):
            rows = logits, torch.cat(self._sampled), input_batch.expanded_idx_mapping
            output.logprobs_tensors = self.sampler.logprobs_for(*rows, wanted)._replace(
                cu_num_generated_tokens=input_batch.cu_num_logits_np.tolist()
            )
        return output
