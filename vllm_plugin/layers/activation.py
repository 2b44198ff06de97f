"""Gated activations."""

import torch
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul

from vllm_plugin import ops


@SiluAndMul.register_oot
class TritonSiluAndMul(SiluAndMul):
    def forward_oot(self, x: torch.Tensor) -> torch.Tensor:
        return ops.silu_and_mul(x if x.stride(-1) == 1 else x.contiguous())


@GeluAndMul.register_oot
class TritonGeluAndMul(GeluAndMul):
    def forward_oot(self, x: torch.Tensor) -> torch.Tensor:
        x = x if x.stride(-1) == 1 else x.contiguous()
        return ops.gelu_and_mul(x, approximate=self.approximate)
