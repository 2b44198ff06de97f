"""The matmuls and activation quantisation on torch. No matmul here quantises its input."""

import torch

from vllm_plugin.ops.activation.reference import activate, gate_and_mul
from vllm_plugin.ops.matmul import reference
from vllm_plugin.ops.matmul.activation_quant import (
    Activations,
    QuantisedActivations,
    empty_quantised,
)
from vllm_plugin.ops.matmul.formats.base import QuantisedWeight
from vllm_plugin.ops.matmul.input_norm import NO_NORM, InputNorm
from vllm_plugin.ops.norm.reference import layer_norm
from vllm_plugin.ops.precision import widen


def rounded_result(
    result: torch.Tensor, x: Activations, add_to: torch.Tensor | None, unrounded: bool = False
) -> torch.Tensor:
    """Store a result that includes `add_to` there, or round it to the model's dtype."""
    if add_to is not None:
        return add_to.copy_(result)
    return result if unrounded else result.to(x.dtype)


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    norm_weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
    activation: str | None = None,
    add_to: torch.Tensor | None = None,
    settled_weight: bool = False,
    unrounded: bool = False,
) -> torch.Tensor:
    normed = reference.normed_input(x, norm_weight, eps, norm_offset)
    result = reference.linear(normed, weight, bias, activation=activation, add_to=add_to)
    return rounded_result(result, x, add_to, unrounded)


def gated_linear(
    gate: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, activation: str
) -> torch.Tensor:
    return linear(gate_and_mul(gate, x, activation).to(x.dtype), weight)


def quantised_linear(
    x: torch.Tensor,
    weight: QuantisedWeight,
    bias: torch.Tensor | None = None,
    *,
    norm_weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
    activation: str | None = None,
    add_to: torch.Tensor | None = None,
) -> torch.Tensor:
    normed = reference.normed_input(x, norm_weight, eps, norm_offset)
    result = reference.linear(normed, weight, bias, activation=activation, add_to=add_to)
    return rounded_result(result, x, add_to)


def fp8_linear(
    x: Activations,
    weight: QuantisedWeight,
    bias: torch.Tensor | None = None,
    *,
    norm_weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
    activation: str | None = None,
    add_to: torch.Tensor | None = None,
    may_quantise: bool = False,
) -> Activations:
    normed = reference.normed_input(x, norm_weight, eps, norm_offset)
    result = reference.linear(normed, weight, bias, activation=activation, add_to=add_to)
    return rounded_result(result, x, add_to)


def quantise_activations(
    x: torch.Tensor,
    group: int,
    norm: InputNorm = NO_NORM,
    *,
    norm_bias: torch.Tensor | None = None,
    activation: str | None = None,
    unquantised: torch.Tensor | None = None,
    out: QuantisedActivations | None = None,
) -> QuantisedActivations:
    if norm_bias is None:
        values = reference.normed_input(x, *norm)
    else:
        weight = None if norm.weight is None else widen(norm.weight) + norm.offset
        values = layer_norm(x, weight, norm_bias, norm.eps)
    if activation is not None:
        values = activate(values, activation)
    if unquantised is not None:
        unquantised.copy_(values)
    if out is None:
        out = empty_quantised(x, len(x), x.shape[1], group)
    codes, scales = reference.quantise(values, group, out.codes.dtype)
    out.codes[: len(x)].copy_(codes)
    out.scales.copy_(scales)
    return out


def quantise_latent_values(
    latents: torch.Tensor, weight: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor
) -> None:
    values = (widen(latents).transpose(0, 1) @ widen(weight)).transpose(0, 1)
    new_codes, new_scales = reference.quantise(values.flatten(1), weight.shape[2])
    codes[: len(latents)].view(new_codes.shape).copy_(new_codes)
    scales[: len(latents)].copy_(new_scales)
