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
from vllm_plugin.worker.sampler import TritonSampler, round_as_our_kernel


class TritonRejectionSampler(RejectionSampler):
    """Samples at every position with our sampler, and accepts drafts while they match."""

    @staticmethod
    def can_replace(replaced: Any, speculation: SpeculativeConfig) -> bool:
        return type(replaced) is RejectionSampler and has_plain_verification(speculation)

    def __init__(self, replaced: RejectionSampler, sampler: TritonSampler) -> None:
        self.__dict__.update(vars(replaced))
        self._our_sampler = sampler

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
        sampled, processed = self._our_sampler.sample(
            logits, expanded_idx_mapping, idx_mapping, idx_mapping_np, pos, draft_sampled,
            expanded_local_pos, seq_lens_upper_bound_np,
        )  # fmt: skip
        width = 1 + self.num_speculative_steps
        verdict = accept_drafts(sampled, draft_sampled, cu_num_logits, width)
        return processed, verdict.tokens, verdict.num_sampled

    def __call__(
        self, logits: torch.Tensor, input_batch: InputBatch, *args: Any, **kwargs: Any
    ) -> SamplerOutput:
        output = super().__call__(logits, input_batch, *args, **kwargs)
        if output.logprobs_tensors is not None:
            round_as_our_kernel(output.logprobs_tensors, logits)
        return output
