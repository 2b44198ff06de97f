"""`quantised_linear` and `quantised_experts`, with their argument checks."""

import torch

from vllm_plugin.ops.activation.kernels import ACTIVATIONS
from vllm_plugin.ops.checks import check_tensor, checked_eps
from vllm_plugin.ops.matmul.hopper import launch as hopper
from vllm_plugin.ops.matmul.linear import InputNorm, check_fused, linear
from vllm_plugin.ops.matmul.quantised.dequantise import expand_weight
from vllm_plugin.ops.matmul.quantised.launch import Rows, launch_product
from vllm_plugin.ops.matmul.quantised.tiles import EXPAND_FROM, tile_rows
from vllm_plugin.ops.moe.fused import check_picks
from vllm_plugin.ops.moe.quantised import multiply_experts
from vllm_plugin.ops.quantised.weights import QuantisedWeight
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
    """`linear` for a quantised weight.

    Where the weight and the chip allow FP8 inputs, more than 32 rows (8 on Hopper) are first
    rounded to FP8, with a scale for each row, or for each 128 inputs if the weight's are in blocks.
    """
    check_tensor("x", x, (None, None), FLOAT_DTYPES, x.device)
    runtime = runtime_for("x", x)
    count, depth = x.shape
    weight.check("weight", (None, depth), x)
    outputs = check_fused(x, weight.outputs, bias, norm_weight, activation, add_to)

    in_gluon = hopper.has_form_for(runtime, x, weight, activation)
    rounds = weight.fp8_inputs and runtime.limits.fp8
    if count >= EXPAND_FROM and outputs and not (in_gluon or rounds):
        return linear(
            x, expand_weight(runtime, weight, x), bias, norm_weight=norm_weight, eps=eps,
            norm_offset=norm_offset, activation=activation, add_to=add_to,
        )  # fmt: skip
    out = x.new_empty((count, outputs)) if add_to is None else add_to
    norm = InputNorm(norm_weight, checked_eps(eps), float(norm_offset))
    arguments = x, weight, bias, activation, out, add_to is not None, norm
    if out.numel() and in_gluon:
        hopper.launch_product(runtime, *arguments)
    elif out.numel():
        size = tile_rows(count, x.dtype, runtime.limits)
        launch_product(runtime, Rows(size, ceil_div(count, size)), *arguments)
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
    """`fused_experts` for quantised weights, which may have biases of [experts, outputs].

    "swigluoai" is gpt-oss's activation: g * sigmoid(1.702 g) * (u + 1), with g at most 7 and u
    between -7 and 7.
    """
    device, dtypes = x.device, (x.dtype,)
    check_tensor("x", x, (None, None), FLOAT_DTYPES, device)
    hidden = x.shape[1]
    w2.check("w2", (None, hidden, None), x)
    experts, inner = len(w2.codes), w2.depth
    w13.check("w13", (experts, 2 * inner, hidden), x)
    for name, bias, size in ("w13_bias", w13_bias, 2 * inner), ("w2_bias", w2_bias, hidden):
        if bias is not None:
            check_tensor(name, bias, (experts, size), dtypes, device)
    check_picks(x, topk_weights, topk_ids, activation, EXPERT_ACTIVATIONS, expert_map, add_to)
    if not (topk_ids.numel() and experts and (expert_map is None or len(expert_map))):
        return x.new_zeros(x.shape) if add_to is None else add_to
    return multiply_experts(
        x, w13, w2, topk_weights, topk_ids,
        activation=activation, expert_map=expert_map, add_to=add_to, biases=(w13_bias, w2_bias),
    )  # fmt: skip
