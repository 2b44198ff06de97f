"""How the states that EAGLE-3 reads cross pipeline stages, where releases differ."""

import torch
from vllm.model_executor.models.interfaces import EagleModelMixin
from vllm.sequence import IntermediateTensors


def states_of_earlier_stages(
    decoder: EagleModelMixin, received: IntermediateTensors | None
) -> list[torch.Tensor]:
    """Return the states that the last stage passes on. From vLLM 0.35 on, the runner does that."""
    if hasattr(decoder, "aux_hidden_state_slot_keys"):
        return []
    return decoder.collect_remote_aux_hidden_states(received)
