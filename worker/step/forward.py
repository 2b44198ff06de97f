"""The stage that runs the model."""

from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import BatchDescriptor, set_forward_context
from vllm.model_executor.models.interfaces import requires_raw_input_tokens

from vllm_plugin.compat.runner import rule_out_masked_tokens
from vllm_plugin.worker.step.mixed_batch import MixedBatch
from vllm_plugin.worker.step.stage import Stage, Step


class Forward(Stage):
    """Computes the logits from the tokens."""

    def _context(self, step: Step, **arguments: Any) -> Any:
        return set_forward_context(
            step.attn_metadata,
            self.runner.vllm_config,
            num_tokens=len(step.tokens),
            cudagraph_runtime_mode=step.graph_mode,
            slot_mapping=step.slot_mappings,
            **arguments,
        )

    @staticmethod
    def _inputs(step: Step) -> dict[str, Any]:
        given = {"input_ids": step.tokens, "positions": step.rotary_positions}
        return given | {"inputs_embeds": None, "intermediate_tensors": None}

    def _compute_logits(self, step: Step, hidden_states: torch.Tensor) -> None:
        step.logits = self.runner.model.compute_logits(hidden_states)
        rule_out_masked_tokens(self.runner, step.logits)

    def run(self, step: Step) -> None:
        with self._context(step):
            output = self.runner.model(**self._inputs(step))
        if self.runner.use_aux_hidden_state_outputs:
            output, step.aux_hidden_states = output
        step.hidden_states = output
        self._compute_logits(step, output)

    def run_mixed(self, step: Step, batch: MixedBatch) -> None:
        """Replay the graph that vLLM's path would, if one is large enough."""
        runner, inputs, size = self.runner, self._inputs(step), len(step.tokens)
        if runner.supports_mm_inputs:  # Its graphs start from the embeddings.
            # The padding may hold an earlier step's image tokens, from outside the vocabulary.
            tokens = step.tokens[: batch.num_tokens]
            embeddings = runner.model_state.encoder_runner.get_inputs_embeds(tokens, [], None)
            inputs["inputs_embeds"] = embeddings[:size]
            if not requires_raw_input_tokens(runner.model):
                inputs["input_ids"] = None
        key = BatchDescriptor(num_tokens=size, num_active_loras=batch.graph.num_active_loras)
        runner.leave_out_unsampled_rows(batch)
        with self._context(step, batch_descriptor=key):
            if step.graph_mode == CUDAGraphMode.NONE:
                step.hidden_states = runner.model(**inputs)
            else:
                step.hidden_states = runner.cudagraph_manager.run_pw_graph(runner.model, inputs)
        self._compute_logits(step, step.hidden_states.index_select(0, batch.logits_indices))
