"""The stage that runs the model."""

from vllm.forward_context import set_forward_context

from vllm_plugin.compat.runner import rule_out_masked_tokens
from vllm_plugin.worker.step.stage import Stage, Step


class Forward(Stage):
    """Computes the logits from the tokens."""

    def run(self, step: Step) -> None:
        model = self.runner.model
        with set_forward_context(
            step.attn_metadata,
            self.runner.vllm_config,
            num_tokens=len(step.tokens),
            cudagraph_runtime_mode=step.graph_mode,
            slot_mapping=step.slot_mappings,
        ):
            output = model(
                input_ids=step.tokens,
                positions=step.rotary_positions,
                inputs_embeds=None,
                intermediate_tensors=None,
            )
        if self.runner.use_aux_hidden_state_outputs:
            output, step.aux_hidden_states = output
        step.hidden_states = output
        step.logits = model.compute_logits(step.hidden_states)
        rule_out_masked_tokens(self.runner, step.logits)
