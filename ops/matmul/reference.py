"""The formulas of the matmul, its epilogue and activation quantisation in plain torch."""

import torch
import torch.nn.functional as F

from vllm_plugin.ops.activation.reference import gate_and_mul
from vllm_plugin.ops.matmul.activation_quant import Activations, QuantisedActivations
from vllm_plugin.ops.matmul.formats.base import QuantisedWeight, per_element
from vllm_plugin.ops.matmul.formats.fp8 import FP8_MAX
from vllm_plugin.ops.norm.reference import rms_norm
from vllm_plugin.ops.precision import widen
from vllm_plugin.ops.shapes import FP8


def values_of(operand: Activations | QuantisedWeight) -> torch.Tensor:
    """Return the numbers that an input or a weight stands for, quantised or not."""
    if isinstance(operand, QuantisedWeight):
        return operand.format.values(operand)
    if isinstance(operand, QuantisedActivations):
        codes = widen(operand.codes[: len(operand)])
        return codes * per_element(operand.scales, codes.shape[1], operand.group)
    return widen(operand)


def round_to_fp8(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def quantise(
    values: torch.Tensor, group: int, dtype: torch.dtype = FP8
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return FP8 or INT8 codes of [M, K], and a scale for each `group`, or with 0 for each row."""
    k, group = values.shape[1], group or values.shape[1]
    largest = F.pad(values.abs(), (0, -k % group)).unflatten(1, (-1, group)).amax(2)
    scales = largest.clamp(min=1e-12) / (FP8_MAX if dtype == FP8 else 127)
    scaled = values / per_element(scales, k, group)
    return round_to_fp8(scaled) if dtype == FP8 else scaled.round().to(dtype), scales


def normed_input(
    x: Activations, norm_weight: torch.Tensor | None, eps: float, norm_offset: float
) -> torch.Tensor:
    x = values_of(x)
    return x if norm_weight is None else rms_norm(x, norm_weight, eps, weight_offset=norm_offset)


def epilogue(
    out: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    add_to: torch.Tensor | None = None,
) -> torch.Tensor:
    if bias is not None:
        out = out + widen(bias)
    if activation == "swigluoai":
        gate, up = out.clamp(max=7).tensor_split(2, dim=-1)
        out = gate * torch.sigmoid(1.702 * gate) * (up.clamp(min=-7) + 1)
    elif activation is not None:
        gate, up = out.tensor_split(2, dim=-1)
        out = gate_and_mul(gate, up, activation)
    return out if add_to is None else widen(add_to) + out


def linear(
    x: Activations,
    weight: torch.Tensor | QuantisedWeight,
    bias: torch.Tensor | None = None,
    *,
    norm_weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
    activation: str | None = None,
    add_to: torch.Tensor | None = None,
) -> torch.Tensor:
    out = F.linear(normed_input(x, norm_weight, eps, norm_offset), values_of(weight))
    return epilogue(out, bias, activation, add_to)
