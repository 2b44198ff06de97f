"""Prompts with one token left, which the scheduler pads with drafts to fit a batch of decodes."""

from typing import Any

import torch
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.prompt_logprob import PromptLogprobsWorker


def verify_padded_prompts(batch: InputBatch) -> None:
    """Have a prompt of one token run as a decode, if the scheduler has padded it with drafts.

    vLLM does so only for the last token of a longer prompt. Otherwise a recurrent layer would take
    the placeholders into its state for good.
    """
    if batch.prefill_runs_as_decode_np is not None and batch.num_draft_tokens_per_req is not None:
        is_padded = batch.is_prefilling_np & (batch.num_draft_tokens_per_req > 0)
        batch.prefill_runs_as_decode_np = batch.prefill_runs_as_decode_np | is_padded


def score_no_placeholders(worker: PromptLogprobsWorker) -> None:
    """Take the placeholders out of the prompts' log-probabilities, where vLLM lists them last."""
    compute = worker.compute_prompt_logprobs

    def without(
        head: Any, hidden: torch.Tensor, batch: InputBatch, *tables: Any
    ) -> dict[str, LogprobsTensors]:
        scores = compute(head, hidden, batch, *tables)
        if not scores or batch.num_draft_tokens_per_req is None:
            return scores
        drafts = dict(zip(batch.req_ids, batch.num_draft_tokens_per_req, strict=True))
        return {
            name: LogprobsTensors(*(each[:rows] for each in padded[:3]))
            for name, padded in scores.items()
            if (rows := len(padded.logprobs) - drafts[name]) > 0
        }

    worker.compute_prompt_logprobs = without
