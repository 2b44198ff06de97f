"""How the states that EAGLE-3 reads cross pipeline stages, where releases differ."""

import torch
from vllm.model_executor.models.interfaces import EagleModelMixin
from vllm.sequence import IntermediateTensors


def states_of_earlier_stages(
    decoder: EagleModelMixin, received: IntermediateTensors | None
) -> list[torch.Tensor]:
    """Those that the last stage must return before its own. From vLLM 0.35 on, the runner does."""
    if hasattr(decoder, "aux_hidden_state_slot_keys"):
        return []
    return decoder.collect_remote_aux_hidden_states(received)
