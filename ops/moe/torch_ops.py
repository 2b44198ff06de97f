"""The experts on torch. They never quantise an input."""

from typing import cast

import torch

from vllm_plugin.ops.lora.adapters import Adapters
from vllm_plugin.ops.matmul.activation_quant import QuantisedActivations
from vllm_plugin.ops.matmul.formats.base import QuantisedWeight
from vllm_plugin.ops.matmul.torch_ops import rounded_result
from vllm_plugin.ops.moe import reference


def fused_experts(
    x: torch.Tensor,
    w13: torch.Tensor,
    w2: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    w13_bias: torch.Tensor | None = None,
    w2_bias: torch.Tensor | None = None,
    activation: str = "silu",
    interleaved: bool = False,
    weight_on_input: bool = False,
    expert_map: torch.Tensor | None = None,
    add_to: torch.Tensor | None = None,
    adapters: tuple[Adapters, Adapters] | None = None,
) -> torch.Tensor:
    result = reference.fused_experts(
        x, w13, w2, topk_weights, topk_ids, w13_bias=w13_bias, w2_bias=w2_bias,
        activation=activation, interleaved=interleaved, weight_on_input=weight_on_input,
        expert_map=expert_map, add_to=add_to, adapters=adapters,
    )  # fmt: skip
    return rounded_result(result, x, add_to)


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
    result = reference.fused_experts(
        x, w13, w2, topk_weights, topk_ids, w13_bias=w13_bias, w2_bias=w2_bias,
        activation=activation, expert_map=expert_map, add_to=add_to,
    )  # fmt: skip
    return rounded_result(result, x, add_to)


def fp8_experts(
    x: QuantisedActivations,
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
    """The formula dequantises x itself."""
    return quantised_experts(
        cast(torch.Tensor, x), w13, w2, topk_weights, topk_ids, w13_bias=w13_bias, w2_bias=w2_bias,
        activation=activation, expert_map=expert_map, add_to=add_to,
    )  # fmt: skip
