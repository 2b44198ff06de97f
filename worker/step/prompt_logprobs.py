"""The log-probabilities of a mixed step's prompt tokens, which vLLM's own code computes."""

import torch
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.worker.step.mixed_batch import MixedBatch
from vllm_plugin.worker.step.pending import Addition


def score_prompts(runner: GPUModelRunner, batch: MixedBatch, hidden: torch.Tensor) -> Addition:
    """Start on those that are asked for. The device's counts must be those before the step."""
    worker, states = runner.prompt_logprobs_worker, runner.req_states
    given, prompt_lens = (runner.model.compute_logits, hidden, batch), states.prompt_len.np
    tables = states.all_token_ids.gpu, states.num_computed_tokens.gpu
    ranked = worker.compute_prompt_logprobs(*given, *tables, prompt_lens)
    ranked = {name: each.to_cpu_nonblocking() for name, each in ranked.items()}
    named = worker.compute_prompt_token_id_logprobs(*given, prompt_lens)
    named = {name: each.to("cpu", non_blocking=True) for name, each in named.items()}

    def add(output: ModelRunnerOutput) -> None:
        output.prompt_logprobs_dict, output.prompt_token_id_logprobs_dict = ranked, named

    return add
