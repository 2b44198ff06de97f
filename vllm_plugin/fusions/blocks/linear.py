"""vLLM's linear layers on `matmul`, with their neighbours fused in.

A layer that does more than multiply, such as one with fully sharded LoRA, runs its own forward.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from vllm.distributed import get_tp_group, tensor_model_parallel_all_reduce
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, RowParallelLinear

from vllm_plugin import ops
from vllm_plugin.fusions.blocks.adapters import LinearAdapters, unwrapped
from vllm_plugin.fusions.blocks.norm import Norm
from vllm_plugin.fusions.parts import unrecognised
from vllm_plugin.layers.linear import TritonLinearMethod
from vllm_plugin.layers.quantised.methods import QuantisedLinearMethod
from vllm_plugin.ops.activation.kernels import activate_and_mul
from vllm_plugin.ops.matmul import fused_quant
from vllm_plugin.ops.matmul.activation_quant import Activations, QuantisedActivations
from vllm_plugin.ops.runtime import runtime_for

# Subclasses in vLLM's models whose forward only picks a kernel
_PLAIN_SUBCLASSES = ("DeepSeekV2FusedQkvAProjLinear", "GateLinear")


@dataclass(slots=True)
class NextNorm:
    """The norm of the layer's next branch. An all-reduce may leave its result here."""

    norm: Norm | None


class Residual(NamedTuple):
    """The residual, and what a block's result goes through before it is added there."""

    stream: torch.Tensor
    norm: Norm | None
    scale: float = 1.0
    rescale: torch.Tensor | None = None
    following: NextNorm | None = None

    @property
    def is_plain(self) -> bool:
        """Whether a kernel may add its result to the stream as it is."""
        return self.norm is None and self.scale == 1

    def add(self, result: torch.Tensor) -> None:
        stream, norm, scale, rescale, _ = self
        if norm is None:
            stream.add_(result, alpha=scale)
        elif scale == 1:
            options: dict[str, Any] = {} if rescale is None else {"scale": rescale}
            options["weight_offset"] = norm.offset
            ops.rms_norm_into(stream, result, norm.weight, norm.eps, **options)
        else:
            stream.add_(norm(result), alpha=scale)

    def add_over_ranks(self, part: torch.Tensor) -> None:
        """Add the sum of the ranks' parts of a result. It must be the block's last change."""
        stream, following = self.stream, self.following or NextNorm(None)
        # The portable op would spend a launch on a norm that the next matmul holds for nothing.
        is_replaced = "all_reduce_add_norm" in runtime_for("part", part).kernels
        if not self.is_plain:
            self.add(tensor_model_parallel_all_reduce(part))
        elif is_replaced and (norm := following.norm) is not None and norm.bias is None:
            normed = ops.all_reduce_add_norm(stream, part, get_tp_group(), **norm.arguments())
            following.norm = norm._replace(known=(stream, cast(torch.Tensor, normed)))
        else:
            ops.all_reduce_add_norm(stream, part, get_tp_group())

    def input(self, norm: Norm | None) -> torch.Tensor:
        """Return a block's input as a tensor of its own."""
        return self.stream.clone() if norm is None else norm(self.stream)


def _only_multiplies(layer: Any) -> bool:
    kind = type(layer)
    if kind.forward.__module__ != LinearBase.__module__ and kind.__name__ not in _PLAIN_SUBCLASSES:
        return False
    if type(layer.quant_method) not in (TritonLinearMethod, QuantisedLinearMethod):
        return False
    gathers = isinstance(layer, ColumnParallelLinear) and layer.gather_output
    splits = isinstance(layer, RowParallelLinear) and not layer.input_is_parallel
    return layer.tp_size == 1 or not (gathers or splits)


class Linear:
    def __init__(self, layer: Any) -> None:
        base = unwrapped(layer)
        if not isinstance(base, LinearBase) or base.skip_bias_add:
            raise unrecognised(layer)
        self.layer, self._module = base, layer
        self.adapters = LinearAdapters.of(layer)
        self.width = sum(base.output_partition_sizes)  # on this rank
        self.is_plain = (layer is base or bool(self.adapters)) and _only_multiplies(base)
        self.quantised: Any = vars(base).get("quantised") if self.is_plain else None
        self.is_partial = isinstance(base, RowParallelLinear) and base.tp_size > 1
        self._bias = None if self.is_partial and base.tp_rank else base.bias

    @property
    def is_bare(self) -> bool:
        """Whether it only multiplies, by a weight that is not quantised, and has no bias."""
        return self.is_plain and self.quantised is None and self.layer.bias is None

    @property
    def active_adapters(self) -> LinearAdapters | None:
        """Its adapters, if a token of this batch has one."""
        return self.adapters if self.adapters and self.adapters.batch.is_active else None

    @property
    def _quantised_alone(self) -> Any:
        """Its quantised weight, unless an adapter needs its input and output as they are."""
        return None if self.active_adapters else self.quantised

    def own_forward(self, x: Activations) -> torch.Tensor:
        result = self._module(x)
        return result[0] if isinstance(result, tuple) else result

    def part(self, x: Activations, **fused: Any) -> torch.Tensor:
        """Compute this rank's part of a plain layer's result. `fused` are `ops.linear`'s."""
        if isinstance(x, QuantisedActivations):
            return cast(torch.Tensor, ops.fp8_linear(x, self.quantised, self._bias, **fused))
        if adapters := self.active_adapters:
            weight = self.layer.weight if self.quantised is None else self.quantised
            return ops.lora_linear(x, weight, adapters.for_tokens(x), self._bias, **fused)
        if self.quantised is None:
            return ops.linear(x, self.layer.weight, self._bias, settled_weight=True, **fused)
        return ops.quantised_linear(x, self.quantised, self._bias, **fused)

    def takes_quantised(self, like: Activations, activation: str | None = None) -> bool:
        """Say whether a kernel that sees whole rows should quantise them to FP8 for this layer."""
        weight = self._quantised_alone
        return weight is not None and fused_quant.takes_quantised(weight, like, activation)

    def prefers_block_scales(self, like: Activations) -> bool:
        """Say the same for a kernel that sees only blocks of a row."""
        weight = self._quantised_alone
        return weight is not None and fused_quant.prefers_block_scales(weight, like)

    def project(
        self, norm: Norm | None, x: Activations, activation: str | None = None
    ) -> torch.Tensor:
        """Normalise and multiply. An activation gates. A quantised x is already normalised."""
        if isinstance(x, QuantisedActivations):
            return self.part(x, activation=activation)
        if norm is not None and norm.is_known_for(x):
            x, norm = norm(x), None
        if norm is not None and (norm.bias is not None or not self.is_plain):
            quantises = self.takes_quantised(x, activation)
            x, norm = norm.quantising(x, self.quantised.group) if quantises else norm(x), None
        if not self.is_plain:
            result = self.own_forward(x)
            return result if activation is None else activate_and_mul(result, activation)
        if norm is None:
            return self.part(x, activation=activation)
        return self.part(x, activation=activation, **norm.arguments())

    def gate(
        self, norm: Norm | None, x: Activations, activation: str, following: "Linear"
    ) -> Activations:
        """Compute the input of the `following` layer, quantised if that gains by it."""
        if norm is not None and norm.is_known_for(x):
            x, norm = norm(cast(torch.Tensor, x)), None
        can_fuse = self._quantised_alone is not None and (norm is None or norm.bias is None)
        if can_fuse and following.prefers_block_scales(x):
            fused = {} if norm is None else norm.arguments()
            return ops.fp8_linear(
                x, self.quantised, self._bias, activation=activation, may_quantise=True, **fused
            )
        return self.project(norm, x, activation)

    def logits(self, x: torch.Tensor, norm: Norm | None = None) -> torch.Tensor:
        """Compute a router's logits, unrounded if it is a plain matmul. `norm` is an RMSNorm."""
        if self.is_bare and self.layer.weight.dtype == x.dtype:
            return self.part(x, unrounded=True, **(norm.arguments() if norm else {}))
        return self.own_forward(norm(x) if norm else x)

    def result(self, x: Activations) -> torch.Tensor:
        """Multiply, and sum over the ranks."""
        if not self.is_plain:
            return self.own_forward(x)
        return tensor_model_parallel_all_reduce(self.part(x)) if self.is_partial else self.part(x)

    def add_to(self, residual: Residual, x: Activations) -> None:
        """Add `result` to the residual. A sum over ranks would round that once for each rank."""
        if self.is_plain and self.is_partial:
            residual.add_over_ranks(self.part(x))
        elif self.is_plain and residual.is_plain:
            self.part(x, add_to=residual.stream)
        else:
            residual.add(self.result(x))
