"""The matmul and its epilogue in plain float64 torch, for checking the kernels."""

import torch
import torch.nn.functional as F

from vllm_plugin.ops.activation.reference import gelu_and_mul, silu_and_mul
from vllm_plugin.ops.norm.reference import rms_norm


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
) -> torch.Tensor:
    if norm_weight is not None:
        x = rms_norm(x, norm_weight, eps, weight_offset=norm_offset)
    out = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    if activation == "silu":
        out = silu_and_mul(out)
    elif activation == "swigluoai":
        gate, up = out.clamp(max=7).chunk(2, dim=-1)
        out = gate * torch.sigmoid(1.702 * gate) * (up.clamp(min=-7) + 1)
    elif activation is not None:
        out = gelu_and_mul(out, approximate="tanh" if activation == "gelu_tanh" else "none")
    return out if add_to is None else add_to + out
