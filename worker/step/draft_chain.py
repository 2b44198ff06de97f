"""The passes of an EAGLE or MTP drafter, with one kernel of bookkeeping between two of them.

vLLM's own loop launches about twenty small ones there, to fill the buffers of its own graphs.
"""

from typing import Any

import torch
from vllm.forward_context import set_forward_context
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.utils import get_drafter_hidden_states

from vllm_plugin.compat.batch import Batch
from vllm_plugin.compat.drafters import draft_logits
from vllm_plugin.ops.step.drafting import DraftInputs, append_draft
from vllm_plugin.ops.step.rows import gather_rows
from vllm_plugin.worker.step.stage import Step

_States = tuple[torch.Tensor, torch.Tensor]  # for the head, and for the next pass


def _take_rows(states: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    taken = states.new_empty(len(rows), states.shape[1])
    gather_rows(states.contiguous(), rows, taken)
    return taken


class DraftChain:
    def __init__(self, runner: GPUModelRunner) -> None:
        self._runner, self._drafter = runner, runner.speculator
        groups = enumerate(self._drafter.attn_groups)
        self._cache_group, self._groups = next((index, each) for index, each in groups if each)
        requests, device = runner.max_num_reqs, runner.device
        self._starts = torch.arange(requests + 1, dtype=torch.int32, device=device)
        self._last_rows = self._starts[1:] * runner.decode_query_len - 1
        self._greedy = torch.full((requests,), -1, device=device)  # no request's settings

    def _forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, states: torch.Tensor,
        metadata: dict[str, Any], slots: dict[str, torch.Tensor],
    ) -> _States:  # fmt: skip
        model, config = self._drafter.model, self._drafter.vllm_config
        with set_forward_context(metadata, config, num_tokens=len(tokens), slot_mapping=slots):
            embeddings = model.embed_input_ids(tokens) if self._drafter.supports_mm_inputs else None
            output = model(
                input_ids=tokens,
                positions=positions,
                hidden_states=states,
                inputs_embeds=embeddings,
            )
        return output if isinstance(output, tuple) else (output, output)

    def _first_pass(self, step: Step) -> _States:
        """Run all of the step's rows, each with the token that was sampled after it.

        Up to a request's last row that stands, those are its new tokens. Only that row goes on.
        """
        if step.aux_hidden_states:
            states = self._drafter.model.combine_hidden_states(torch.cat(step.aux_hidden_states, 1))
        else:
            states = get_drafter_hidden_states(self._runner.model, step.hidden_states)
        last_rows = self._last_rows[: len(step.requests)] - step.verdict.num_rejected
        for_head, states = self._forward(
            step.sampled, step.positions, states, step.attn_metadata, step.slot_mappings
        )
        taken = _take_rows(for_head, last_rows)
        return taken, taken if states is for_head else _take_rows(states, last_rows)

    def _later_pass(
        self, inputs: DraftInputs, states: torch.Tensor, table: torch.Tensor
    ) -> _States:
        metadata: dict[str, Any] = {}
        rows = len(states)
        starts = self._starts[: rows + 1]
        batch = Batch(starts, inputs.seq_lens, table, rows, 1, self._runner.max_model_len)
        for group in self._groups:
            metadata |= dict.fromkeys(group.layer_names, group.metadata_builders[0].plan(batch))
        slots = dict.fromkeys(metadata, inputs.slots)
        return self._forward(inputs.tokens, inputs.positions, states, metadata, slots)

    def propose(self, step: Step) -> None:
        """Write each request's next drafts to the step's state, which must have its new tokens."""
        table = step.batches[self._cache_group].block_table
        block_size = self._runner.block_tables.block_sizes[self._cache_group]
        greedy, drafts = self._greedy[: len(step.requests)], step.state.width - 1
        for_head, states = self._first_pass(step)
        for index in range(drafts):
            logits, offsets = draft_logits(self._drafter.model, for_head)
            best = self._runner.sampler.sample_logits(logits, greedy, greedy)
            inputs = append_draft(
                step.state, step.requests, best, index, table, block_size, offsets
            )
            if index + 1 < drafts:
                for_head, states = self._later_pass(inputs, states, table)
