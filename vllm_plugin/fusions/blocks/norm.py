"""A layer's norms, in the forms that the kernels take."""

from typing import Any, NamedTuple

import torch
from torch import nn
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, LayerNorm, RMSNorm

from vllm_plugin import ops
from vllm_plugin.fusions.parts import unrecognised
from vllm_plugin.ops.checks import checked_eps
from vllm_plugin.ops.matmul.activation_quant import QuantisedActivations, quantise_activations
from vllm_plugin.ops.matmul.input_norm import InputNorm


class Norm(NamedTuple):
    """An RMSNorm that multiplies by `weight + offset`, or with a bias, a LayerNorm."""

    weight: torch.Tensor
    eps: float
    offset: float = 0.0
    bias: torch.Tensor | None = None
    known: tuple[torch.Tensor, torch.Tensor] | None = None  # an input, and an earlier op's result

    def is_known_for(self, x: object) -> bool:
        return self.known is not None and self.known[0] is x

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self.known is not None and self.is_known_for(x):
            return self.known[1]
        if self.bias is not None:
            return ops.layer_norm(x, self.weight, self.bias, self.eps)
        return ops.rms_norm(x, self.weight, self.eps, weight_offset=self.offset)

    def arguments(self) -> dict[str, Any]:
        """Return it as keyword arguments of `ops.linear`, which leave out the bias."""
        return {"norm_weight": self.weight, "eps": self.eps, "norm_offset": self.offset}

    def fused(self) -> InputNorm:
        """Return it as a matmul's argument, which leaves out the bias."""
        return InputNorm(self.weight, checked_eps(self.eps), self.offset)

    def quantising(
        self, x: torch.Tensor, group: int, unquantised: torch.Tensor | None = None
    ) -> QuantisedActivations:
        """Normalise and quantise to FP8 in one kernel."""
        return quantise_activations(
            x, group, self.fused(), norm_bias=self.bias, unquantised=unquantised
        )


def _computes_as(module: Any, kind: Any) -> bool:
    return isinstance(module, kind) and type(module).forward_native is kind.forward_native


def rms_norm(module: Any) -> Norm:
    if _computes_as(module, GemmaRMSNorm):
        return Norm(module.weight, module.variance_epsilon, offset=1.0)
    if _computes_as(module, RMSNorm) and module.has_weight and not module.variance_size_override:
        return Norm(module.weight, module.variance_epsilon)
    raise unrecognised(module)


def weightless_eps(module: Any) -> float:
    """Read an RMSNorm without a weight."""
    if not _computes_as(module, RMSNorm) or module.has_weight or module.variance_size_override:
        raise unrecognised(module)
    return float(module.variance_epsilon)


def any_norm(module: Any) -> Norm:
    """Read an RMSNorm or a LayerNorm."""
    if type(module).__name__ == "OlmoLayerNorm":  # It has no parameters.
        ones = torch.ones(module.normalized_shape, dtype=torch.float32)
        return Norm(ones, 1e-5, bias=torch.zeros_like(ones))
    if type(module) in (LayerNorm, nn.LayerNorm) and module.bias is not None:
        return Norm(module.weight, module.eps, bias=module.bias)
    return rms_norm(module)
