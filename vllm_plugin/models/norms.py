"""The decoder's norm, in each family's form."""

import torch
from torch import nn

from vllm_plugin import ops
from vllm_plugin.models.description import Family
from vllm_plugin.ops.checks import checked_eps
from vllm_plugin.ops.matmul.activation_quant import QuantisedActivations, quantise_activations
from vllm_plugin.ops.matmul.input_norm import InputNorm


class Norm(nn.Module):
    def __init__(self, family: Family, size: int, eps: float | None = None) -> None:
        super().__init__()
        self.eps, self.offset = eps or family.eps, float(family.norm == "1 + w")
        self.weight = nn.Parameter(torch.ones(size), requires_grad=False)
        self.bias = None
        if family.norm == "layer":
            self.bias = nn.Parameter(torch.zeros(size), requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.bias is not None:
            return ops.layer_norm(x, self.weight, self.bias, self.eps)
        return ops.rms_norm(x, self.weight, self.eps, weight_offset=self.offset)

    def fused(self) -> InputNorm:
        """As the kernel after it takes it, without the bias."""
        return InputNorm(self.weight, checked_eps(self.eps), self.offset)

    def rounding(
        self, x: torch.Tensor, group: int, unquantised: torch.Tensor | None = None
    ) -> QuantisedActivations:
        return quantise_activations(
            x, group, self.fused(), norm_bias=self.bias, unquantised=unquantised
        )
