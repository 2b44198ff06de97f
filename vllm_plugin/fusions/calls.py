"""The four ways in which a model calls its layers, each around a function that works in place."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from vllm.distributed import get_pp_group

from vllm_plugin.fusions.layer import LayerInputs
from vllm_plugin.fusions.parts import UnrecognisedError

Body = Callable[[torch.Tensor, LayerInputs], None]  # The tensor is the residual, [tokens, hidden].
Forward = Callable[..., Any]


class Calls:
    """layer(positions, hidden_states) returns the residual."""

    known_tensors = frozenset({"positions", "hidden_states"})  # of a layer's arguments

    def forward(self, body: Body, *, copies_input: bool) -> Forward:
        """Return a layer's forward. Unless it `copies_input`, it overwrites that."""

        def forward(positions: Any, hidden_states: torch.Tensor, *_: Any, **__: Any) -> Any:
            stream = hidden_states.clone() if copies_input else hidden_states
            body(stream, LayerInputs(positions))
            return stream

        return forward

    def total(self, result: Any) -> torch.Tensor:
        """Return the residual that a layer's result stands for."""
        return result

    def result(self, stream: torch.Tensor, added: torch.Tensor) -> Any:
        """Return what vLLM's layer would, if its last block added this to the residual."""
        return stream + added


class TransformersCalls(Calls):
    """layer(hidden_states, position_ids=...) returns the residual. Both may have a batch of one."""

    # The rotary table stands for the embeddings, and vLLM's attention ignores the mask.
    known_tensors = frozenset(
        {"hidden_states", "position_ids", "position_embeddings", "cache_position", "attention_mask"}
    )

    def forward(self, body: Body, *, copies_input: bool) -> Forward:
        def forward(
            hidden_states: torch.Tensor, *_: Any, position_ids: Any = None, **__: Any
        ) -> torch.Tensor:
            stream = hidden_states.clone() if copies_input else hidden_states
            positions: Any = None if position_ids is None else position_ids.view(-1)
            body(stream.view(-1, stream.shape[-1]), LayerInputs(positions))
            return stream

        return forward


class Gemma4Calls(Calls):
    """layer(positions, hidden_states, None, per_layer_input) returns the residual and None."""

    known_tensors = Calls.known_tensors | {"per_layer_input"}

    def forward(self, body: Body, *, copies_input: bool) -> Forward:
        def forward(
            positions: Any, hidden_states: Any, residual: Any, per_layer_input: Any = None, **_: Any
        ) -> Any:
            stream = hidden_states.clone() if copies_input else hidden_states
            body(stream, LayerInputs(positions, per_layer_input))
            return stream, None

        return forward

    def total(self, result: Any) -> torch.Tensor:
        return result[0] if result[1] is None else result[0] + result[1]

    def result(self, stream: torch.Tensor, added: torch.Tensor) -> Any:
        return stream + added, None


class PairCalls(Calls):
    """layer(positions, hidden_states, residual) returns a pair, which the next norm adds up.

    The three come in any `order`. A fused layer has done the adding, so its pair is the sum and
    zeros, which the next one skips.
    """

    known_tensors = Calls.known_tensors | {"residual"}

    def __init__(self, order: Sequence[str]) -> None:
        self._order = order
        self._is_sent = not get_pp_group().is_last_rank
        self._row: torch.Tensor | None = None
        self._zeros: torch.Tensor | None = None

    def _zeros_like(self, stream: torch.Tensor) -> torch.Tensor:
        if self._is_sent:
            return torch.zeros_like(stream)
        if self._row is None:
            self._row = stream.new_zeros(stream.shape[1])
        return self._row.expand_as(stream)

    def forward(self, body: Body, *, copies_input: bool) -> Forward:
        def by_name(positions: Any, hidden_states: torch.Tensor, residual: Any, **_: Any) -> Any:
            if residual is None or residual is self._zeros:
                stream = hidden_states.clone() if copies_input else hidden_states
            else:
                stream = hidden_states + residual
            if residual is None or residual is not self._zeros:
                self._zeros = self._zeros_like(stream)
            body(stream, LayerInputs(positions))
            return stream, self._zeros

        return lambda *args, **kwargs: by_name(
            **dict(zip(self._order, args, strict=False)), **kwargs
        )

    def total(self, result: Any) -> torch.Tensor:
        hidden_states, residual = result
        return hidden_states + residual

    def result(self, stream: torch.Tensor, added: torch.Tensor) -> Any:
        return added, stream


def calls_of(layers: Iterable[nn.Module]) -> Calls:
    """Tell how the layers are called, from their forwards' first parameters."""
    signatures = {tuple(inspect.signature(each.forward).parameters): each for each in layers}
    if len(signatures) != 1:
        raise UnrecognisedError("their differing arguments")
    names, layer = signatures.popitem()
    match names:
        case ["positions", "hidden_states", "residual", "per_layer_input", *_]:
            return Gemma4Calls()
        case _ if set(names[:3]) == PairCalls.known_tensors:
            return PairCalls(names[:3])
        case ["positions", "hidden_states", *_]:
            return Calls()
        case ["hidden_states", *others] if "residual" not in others and "positions" not in others:
            return TransformersCalls()
    raise UnrecognisedError(f"the arguments of their {type(layer).__name__}")
