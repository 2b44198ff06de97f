"""The adapters of a linear layer that LoRA wraps, in the form that `ops.lora_linear` takes."""

from typing import Any, NamedTuple, Self

import torch
from vllm.lora import layers

from vllm_plugin import ops
from vllm_plugin.layers.lora import TritonPunicaWrapper, without_experts

# These only add B @ A to this rank's part of the weight. The fully sharded ones also communicate.
_PLAIN_WRAPPERS = (
    layers.ColumnParallelLinearWithLoRA,
    layers.MergedColumnParallelLinearWithLoRA,
    layers.MergedColumnParallelLinearVariableSliceWithLoRA,
    layers.QKVParallelLinearWithLoRA,
    layers.MergedQKVParallelLinearWithLoRA,
    layers.RowParallelLinearWithLoRA,
    layers.ReplicatedLinearWithLoRA,
)


def unwrapped(layer: Any) -> Any:
    return layer.base_layer if isinstance(layer, layers.BaseLayerWithLoRA) else layer


class LinearAdapters(NamedTuple):
    """Views of a layer's slots, into which vLLM loads adapters in place."""

    a: list[torch.Tensor]
    b: list[torch.Tensor]
    batch: TritonPunicaWrapper

    @classmethod
    def of(cls, layer: Any) -> Self | None:
        """Read a layer's, unless it has none or they need its own forward."""
        if type(layer) not in _PLAIN_WRAPPERS:
            return None
        a, b = without_experts(layer.lora_a_stacked), without_experts(layer.lora_b_stacked)
        return cls(a, b, layer.punica_wrapper)

    def followed_by(self, other: Self) -> Self:
        """Return those of two weights that were joined."""
        return self._replace(a=self.a + other.a, b=self.b + other.b)

    def for_tokens(self, x: torch.Tensor) -> ops.Adapters:
        return ops.Adapters(self.a, self.b, self.batch.token_slots[: len(x)])
