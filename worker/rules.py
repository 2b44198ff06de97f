"""Each request's sampling rules, at device addresses that a CUDA graph can keep.

The lists and counts are the tensors of vLLM's own processors, so a request may cross between the
fast step and vLLM's path. Only the single numbers are copied, since vLLM's buffers of those rotate.
"""

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample.bad_words import BadWordsState
from vllm.v1.worker.gpu.sample.logit_bias import LogitBiasState
from vllm.v1.worker.gpu.sample.penalties import PenaltiesState
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.sample.thinking_budget import ThinkingBudgetState, apply_thinking_budget

from vllm_plugin.ops.sampling.rules import BadWords, Penalties, SamplingRules, TokenList

BUILT_IN_PROCESSORS = LogitBiasState, PenaltiesState, BadWordsState
_MARGIN = 4  # entries before the first request's, of which padding reads the last


class DeviceRules:
    def __init__(self, sampler: Sampler, device: torch.device) -> None:
        bias: LogitBiasState = sampler.logits_processors[0]
        penalties: PenaltiesState = sampler.logits_processors[1]
        words: BadWordsState = sampler.logits_processors[2]
        self._thinking: ThinkingBudgetState = sampler.thinking_budget_state
        self._requests = requests = sampler.req_states
        self._fields = [
            penalties.repetition_penalty, penalties.frequency_penalty, penalties.presence_penalty,
            bias.num_allowed_token_ids, bias.num_logit_bias, bias.num_stop_token_ids, bias.min_lens,
            bias.restore_when_all_masked, words.num_bad_words, requests.prompt_len,
        ]  # fmt: skip
        if self._thinking.enabled:
            self._fields.append(self._thinking.thinking_token_budget)
        shape = len(self._fields), _MARGIN + requests.max_num_reqs
        self._on_host = np.full(shape, -1, np.int32)
        self._on_device = torch.empty(shape, dtype=torch.int32, device=device)
        rows = zip(self._on_device[:, _MARGIN:], self._fields, strict=True)
        (
            repetition, frequency, presence, num_allowed, num_biased, num_stops, min_lengths,
            may_stop_early, num_words, prompt_lengths, *self._budgets,
        ) = (row.view(field.dtype) for row, field in rows)  # fmt: skip
        counts = penalties.prompt_bin_mask, penalties.output_bin_counts
        self.tables = SamplingRules(
            TokenList(num_allowed, bias.allowed_token_ids.gpu),
            TokenList(num_biased, bias.logit_bias_token_ids.gpu),
            bias.logit_bias.gpu,
            Penalties(repetition, frequency, presence, *counts),
            TokenList(num_stops, bias.stop_token_ids.gpu),
            min_lengths,
            may_stop_early,
            BadWords(num_words, words.bad_word_offsets.gpu, words.bad_word_token_ids.gpu),
            prompt_lengths,
            requests.all_token_ids.gpu,
        )
        self.publish()

    def publish(self) -> None:
        """Give the device the numbers of the requests that were added."""
        self._on_host[:, _MARGIN:] = [field.np.view(np.int32) for field in self._fields]
        async_tensor_h2d(self._on_host, out=self._on_device)

    def end_thinking(
        self,
        logits: torch.Tensor,
        requests: torch.Tensor,
        token_requests: torch.Tensor,
        inputs: torch.Tensor,
        drafts_before: torch.Tensor,
    ) -> None:
        """Force the end of reasoning in each row whose request has spent its thinking budget.

        vLLM's kernels do it: they write one logit, and keep their search's state for both paths.
        They compile only for inputs of the same dtype as the request's tokens.
        """
        state = self._thinking
        if state.enabled:
            apply_thinking_budget(
                logits, requests, token_requests, self._budgets[0], self.tables.token_ids,
                self._requests.total_len.gpu, inputs.int(), drafts_before,
                state.cached_last_start, state.cached_last_end, state.cached_scan_pos,
                state.reasoning_start_token_ids, state.natural_reasoning_end_token_ids,
                state.reasoning_end_token_ids,
            )  # fmt: skip
