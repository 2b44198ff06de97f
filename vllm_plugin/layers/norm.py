"""RMSNorm. As a provider of vLLM's IR ops it also serves subclasses and Transformers models."""

import torch
from torch import Tensor
from vllm import ir
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNormGated

from vllm_plugin import ops
from vllm_plugin.ops.shapes import FLOAT_DTYPES

PROVIDER = "triton_platform"


def _fits_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    plain_weight = weight is None or (weight.shape == x.shape[-1:] and weight.is_contiguous())
    return plain_weight and variance_size is None and x.stride(-1) == 1 and x.dtype in FLOAT_DTYPES


def _fits_add_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> bool:
    plain_residual = x_residual.shape == x.shape and x_residual.stride(-1) == 1
    return plain_residual and _fits_norm(x, weight, epsilon, variance_size)


@ir.ops.rms_norm.register_impl(PROVIDER, supports_args=_fits_norm)
def rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    return ops.rms_norm(x, weight, epsilon)


@ir.ops.fused_add_rms_norm.register_impl(PROVIDER, supports_args=_fits_add_norm)
def fused_add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    return ops.add_rms_norm(x, x_residual, weight, epsilon)


@GemmaRMSNorm.register_oot
class TritonGemmaRMSNorm(GemmaRMSNorm):
    """Adds the 1 inside the kernel, where vLLM's own builds 1 + weight on every call."""

    def forward_oot(
        self, x: torch.Tensor, residual: torch.Tensor | None = None
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        x = x if x.stride(-1) == 1 else x.contiguous()
        if residual is None:
            return ops.rms_norm(x, self.weight, self.variance_epsilon, weight_offset=1.0)
        return ops.add_rms_norm(x, residual, self.weight, self.variance_epsilon, weight_offset=1.0)


@RMSNormGated.register_oot
class TritonRMSNormGated(RMSNormGated):
    forward_oot = RMSNormGated.forward_cuda  # which is a Triton kernel
