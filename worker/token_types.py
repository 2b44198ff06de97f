"""A cross-encoder's token types, which tell the query from the document, inside graphs.

vLLM passes them in a new tensor at each step, and none while it captures. Its own graphs begin
after they are read. Ours hold the whole forward pass, so a replay would ignore them.
"""

import inspect
from typing import Any

import torch
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states.encoder_only import EncoderOnlyModelState

_NAME = "token_type_ids"


class FixedTokenTypes(EncoderOnlyModelState):
    """Always passes token types, at one address. A model takes zeros for none."""

    @staticmethod
    def can_replace(state: Any) -> bool:
        return (
            type(state) is EncoderOnlyModelState
            and _NAME in inspect.signature(state.model.forward).parameters
        )

    def __init__(self, replaced: EncoderOnlyModelState) -> None:
        self.__dict__.update(vars(replaced))
        self._types = torch.zeros(self.max_num_tokens, dtype=torch.int32, device=self.device)

    def prepare_inputs(self, input_batch: InputBatch, *args: Any, **kwargs: Any) -> dict[str, Any]:
        inputs = super().prepare_inputs(input_batch, *args, **kwargs)
        fixed, given = self._types[: input_batch.num_tokens_after_padding], inputs.get(_NAME)
        return {**inputs, _NAME: fixed.zero_() if given is None else fixed.copy_(given)}

    def prepare_dummy_inputs(self, num_reqs: int, num_tokens: int) -> dict[str, Any]:
        inputs = super().prepare_dummy_inputs(num_reqs, num_tokens)
        return {**inputs, _NAME: self._types[:num_tokens]}
