"""The public matmuls, which check their arguments for `matmul`."""

from typing import cast

import torch

from vllm_plugin.ops.activation.kernels import ACTIVATIONS
from vllm_plugin.ops.checks import check_tensor, checked_eps
from vllm_plugin.ops.matmul.activation_quant import Activations
from vllm_plugin.ops.matmul.dispatch import matmul
from vllm_plugin.ops.matmul.epilogue import Epilogue
from vllm_plugin.ops.matmul.formats.base import QuantisedWeight
from vllm_plugin.ops.matmul.input_norm import InputNorm
from vllm_plugin.ops.runtime import replaceable
from vllm_plugin.ops.shapes import FLOAT_DTYPES


def check_fused(
    x: torch.Tensor,
    weight_rows: int,
    bias: torch.Tensor | None,
    norm_weight: torch.Tensor | None,
    activation: str | None,
    add_to: torch.Tensor | None,
    unrounded: bool = False,
) -> None:
    """Check the norm and the epilogue of a matmul."""
    (m, k), device, dtypes = x.shape, x.device, (x.dtype,)
    if bias is not None:
        check_tensor("bias", bias, (weight_rows,), dtypes, device)
    if norm_weight is not None:
        check_tensor("norm_weight", norm_weight, (k,), FLOAT_DTYPES, device)
    if activation not in (None, *ACTIVATIONS):
        raise ValueError(f"activation must be one of {ACTIVATIONS} or None, not {activation!r}")
    n, odd = divmod(weight_rows, 1 if activation is None else 2)
    if odd:
        raise ValueError(f"weight must have an even number of rows to gate, not {weight_rows}")
    if add_to is not None:
        check_tensor("add_to", add_to, (m, n), dtypes, device)
    if unrounded and (activation is not None or bias is not None or add_to is not None):
        raise ValueError("unrounded takes no bias, activation or add_to")


@replaceable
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
    """Compute x @ weight.T + bias, for x of [M, K] and weight of [N, K].

    With `norm_weight`, x first goes through `rms_norm`. `activation` is "silu", "gelu" or
    "gelu_tanh", and gates: the result is activation(first half) * second half. With `add_to`, which
    must not overlap x, the result is added to that tensor in place, and it is returned.

    Up to 64 rows, all this is one kernel wherever the tile policy has one; otherwise the matmul is
    torch's. `settled_weight` promises that the two kernels before this call do not write `weight`.
    With it, Hopper's kernel takes the larger gated matmuls on which it beats that.
    `unrounded` returns fp32, and takes no bias, activation or `add_to`.
    """
    check_tensor("x", x, (None, None), FLOAT_DTYPES, x.device)
    check_tensor("weight", weight, (None, x.shape[1]), (x.dtype,), x.device)
    check_fused(x, weight.shape[0], bias, norm_weight, activation, add_to, unrounded)
    epilogue = Epilogue(bias, activation, add_to, fp32=unrounded)
    norm = InputNorm(norm_weight, checked_eps(eps), float(norm_offset))
    return cast(torch.Tensor, matmul(x, weight, epilogue, norm, settled_weight=settled_weight))


@replaceable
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
    """Compute `linear` for a quantised weight.

    Where the weight and the chip allow FP8 inputs, more than 32 rows (8 on Hopper) are first
    quantised to FP8, with a scale for each row, or each 128 of K if the weight has block scales.
    Where a weight allows INT8 inputs, more than 32 rows of 16 bits are quantised to that.
    """
    check_tensor("x", x, (None, None), FLOAT_DTYPES, x.device)
    weight.check("weight", (None, x.shape[1]), x)
    check_fused(x, weight.n, bias, norm_weight, activation, add_to)
    norm = InputNorm(norm_weight, checked_eps(eps), float(norm_offset))
    return cast(torch.Tensor, matmul(x, weight, Epilogue(bias, activation, add_to), norm))


@replaceable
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
    """Compute `quantised_linear` between kernels that hand on FP8, without checking the arguments.

    x may be quantised already, and then takes no norm. With `may_quantise`, a gated result comes
    quantised too, with a scale for each 128, wherever that beats a separate kernel. A quantised x
    needs a weight and a chip that allow FP8 inputs.
    """
    norm = InputNorm(norm_weight, checked_eps(eps), float(norm_offset))
    return matmul(x, weight, Epilogue(bias, activation, add_to, quantise=may_quantise), norm)
