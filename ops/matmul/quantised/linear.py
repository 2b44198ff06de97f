"""`quantised_linear` and `quantised_experts`, with their argument checks."""

import torch

from vllm_plugin.ops.activation.kernels import ACTIVATIONS
from vllm_plugin.ops.checks import check_tensor, checked_eps
from vllm_plugin.ops.matmul.formats.base import QuantisedWeight
from vllm_plugin.ops.matmul.hopper import launch as hopper
from vllm_plugin.ops.matmul.linear import InputNorm, check_fused, linear
from vllm_plugin.ops.matmul.quantised.dequantise import dequantise_weight
from vllm_plugin.ops.matmul.quantised.launch import RowTiling, launch_matmul
from vllm_plugin.ops.matmul.quantised.tiles import DEQUANTISE_FROM_M
from vllm_plugin.ops.moe.fused import check_topk
from vllm_plugin.ops.moe.quantised import launch_quantised_experts
from vllm_plugin.ops.runtime import replaceable, runtime_for
from vllm_plugin.ops.shapes import FLOAT_DTYPES, ceil_div

EXPERT_ACTIVATIONS = (*ACTIVATIONS, "swigluoai")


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
    """
    check_tensor("x", x, (None, None), FLOAT_DTYPES, x.device)
    runtime = runtime_for("x", x)
    m, k = x.shape
    weight.check("weight", (None, k), x)
    n = check_fused(x, weight.n, bias, norm_weight, activation, add_to)

    on_hopper = hopper.supports(runtime, x, weight, activation)
    fp8_inputs = weight.fp8_inputs and runtime.limits.fp8
    if m >= DEQUANTISE_FROM_M and n and not (on_hopper or fp8_inputs):
        return linear(
            x, dequantise_weight(runtime, weight, x), bias, norm_weight=norm_weight, eps=eps,
            norm_offset=norm_offset, activation=activation, add_to=add_to,
        )  # fmt: skip
    out = x.new_empty((m, n)) if add_to is None else add_to
    norm = InputNorm(norm_weight, checked_eps(eps), float(norm_offset))
    arguments = x, weight, bias, activation, out, add_to is not None, norm
    if out.numel() and on_hopper:
        hopper.launch_matmul(runtime, *arguments)
    elif out.numel():
        block_m = runtime.tiles.quantised_block_m(m, x.dtype, runtime.limits)
        launch_matmul(runtime, RowTiling(block_m, ceil_div(m, block_m)), *arguments)
    return out


@replaceable
def quantised_experts(
    x: torch.Tensor,
    w13: QuantisedWeight,
    w2: QuantisedWeight,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    w13_bias: torch.Tensor | None = None,
    w2_bias: torch.Tensor | None = None,
    activation: str = "silu",
    expert_map: torch.Tensor | None = None,
    add_to: torch.Tensor | None = None,
) -> torch.Tensor:
    """Compute `fused_experts` for quantised weights, which may have biases of [experts, N].

    "swigluoai" is gpt-oss's activation: g * sigmoid(1.702 g) * (u + 1), with g at most 7 and u
    between -7 and 7.
    """
    device, dtypes = x.device, (x.dtype,)
    check_tensor("x", x, (None, None), FLOAT_DTYPES, device)
    hidden = x.shape[1]
    w2.check("w2", (None, hidden, None), x)
    experts, intermediate = len(w2.codes), w2.k
    w13.check("w13", (experts, 2 * intermediate, hidden), x)
    for name, bias, size in ("w13_bias", w13_bias, 2 * intermediate), ("w2_bias", w2_bias, hidden):
        if bias is not None:
            check_tensor(name, bias, (experts, size), dtypes, device)
    check_topk(x, topk_weights, topk_ids, activation, EXPERT_ACTIVATIONS, expert_map, add_to)
    if not (topk_ids.numel() and experts and (expert_map is None or len(expert_map))):
        return x.new_zeros(x.shape) if add_to is None else add_to
    return launch_quantised_experts(
        x, w13, w2, topk_weights, topk_ids,
        activation=activation, expert_map=expert_map, add_to=add_to, biases=(w13_bias, w2_bias),
    )  # fmt: skip
