"""`quantised_experts`, and its launches, whose input may be quantised already."""

import torch

from vllm_plugin.ops.activation.kernels import ACTIVATIONS
from vllm_plugin.ops.checks import check_tensor
from vllm_plugin.ops.matmul.activation_quant import (
    Activations,
    QuantisedActivations,
    empty_quantised,
)
from vllm_plugin.ops.matmul.epilogue import Epilogue
from vllm_plugin.ops.matmul.formats.base import QuantisedWeight
from vllm_plugin.ops.matmul.fused_quant import can_prequantise, pays_in_portable_kernel
from vllm_plugin.ops.matmul.hopper.launch import ExpertRows
from vllm_plugin.ops.matmul.hopper.tiles import SMALL_M
from vllm_plugin.ops.matmul.input_norm import NO_NORM
from vllm_plugin.ops.matmul.quantised.launch import RowTiling, launch_matmul
from vllm_plugin.ops.matmul.quantised.tiles import BLOCK_MS, MIN_FP8_BLOCK_M
from vllm_plugin.ops.moe import quantised_hopper as hopper
from vllm_plugin.ops.moe.fused import check_biases, check_topk, combine_experts, sort_by_expert
from vllm_plugin.ops.moe.quantised_hopper import Projection
from vllm_plugin.ops.runtime import Runtime, replaceable, runtime_for
from vllm_plugin.ops.shapes import FLOAT_DTYPES

EXPERT_ACTIVATIONS = (*ACTIVATIONS, "swigluoai")


def _tokens_per_expert(num_ids: int, ids: int) -> float:
    """Estimate an expert's M as twice the average, since tokens are not spread evenly."""
    return 2 * num_ids / ids


def experts_take_quantised(w13: QuantisedWeight, like: torch.Tensor, top_k: int, ids: int) -> bool:
    """Say whether the experts would themselves quantise an input like `like`."""
    runtime = runtime_for("x", like)
    if block_m := hopper.choose_block_m(runtime, like, (w13,), top_k, ids):
        return block_m > SMALL_M and can_prequantise(runtime, w13)
    m = _tokens_per_expert(len(like) * top_k, ids)
    block_m = runtime.tiles.quantised_block_m(m, like.dtype, runtime.limits)
    return block_m >= MIN_FP8_BLOCK_M and can_prequantise(runtime, w13)


def _launch_portable(
    runtime: Runtime,
    x: Activations,
    up: Projection,
    down: Projection,
    routing: tuple[torch.Tensor, torch.Tensor | None],
    ranges: dict[str, int],
    results: torch.Tensor,
) -> None:
    """Run both matmuls on the portable kernel, and write a row of `results` for each top-k id."""
    num_ids, w2 = len(results), down.weight
    sizes = ranges["IDS"], ranges["EXPERTS"], routing[0].shape[1]
    gated: Activations | None = None
    if len(x) == 1 and not runtime.invariant:
        tiling = RowTiling(BLOCK_MS[0], num_ids, (*routing, None, None), *sizes)
    else:
        m = _tokens_per_expert(num_ids, ranges["IDS"])
        block_m = runtime.tiles.quantised_block_m(m, x.dtype, runtime.limits)
        if isinstance(x, QuantisedActivations):
            block_m = max(block_m, MIN_FP8_BLOCK_M)
        if (
            block_m >= MIN_FP8_BLOCK_M
            and up.weight.fp8_inputs
            and pays_in_portable_kernel(runtime, w2, m)
        ):
            block_m, gated = MIN_FP8_BLOCK_M, empty_quantised(x, num_ids, w2.k)
        order, records = sort_by_expert(runtime, routing, ranges, block_m)
        tiling = RowTiling(block_m, len(records) // 3, (None, None, order, records), *sizes)
    if gated is None:
        gated = results.new_empty((num_ids, w2.k))
    launch_matmul(runtime, tiling, x, *up, NO_NORM, gated)
    launch_matmul(runtime, tiling, gated, *down, NO_NORM, results)


def launch_quantised_experts(
    x: Activations,
    w13: QuantisedWeight,
    w2: QuantisedWeight,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    activation: str,
    expert_map: torch.Tensor | None,
    add_to: torch.Tensor | None,
    biases: tuple[torch.Tensor | None, torch.Tensor | None] = (None, None),
) -> torch.Tensor:
    """Compute `quantised_experts` without checking the arguments."""
    runtime, experts, hidden, top_k = runtime_for("x", x), len(w2.codes), w13.k, topk_ids.shape[1]
    routing, topk_weights = (topk_ids.contiguous(), expert_map), topk_weights.contiguous()
    num_ids, ids = topk_ids.numel(), experts if expert_map is None else len(expert_map)
    ranges = {"IDS": ids, "EXPERTS": experts}
    w13_bias, w2_bias = (bias if bias is None else bias.contiguous() for bias in biases)
    up, down = Projection(w13, Epilogue(w13_bias, activation)), Projection(w2, Epilogue(w2_bias))
    out = w2.codes.new_empty((len(x), hidden), dtype=x.dtype) if add_to is None else add_to
    block_m = hopper.choose_block_m(runtime, x, (w13, w2), top_k, ids)
    if block_m == 1:
        assert isinstance(x, torch.Tensor)
        rows = ExpertRows(num_ids, top_k, ids, *routing)
        down = Projection(w2, Epilogue(w2_bias, residual=add_to))
        hopper.launch_unsorted(runtime, x, up, down, rows, topk_weights, out)
        return out
    results = out.new_empty((num_ids, hidden))
    if block_m is None:
        _launch_portable(runtime, x, up, down, routing, ranges, results)
    else:
        order, records = sort_by_expert(runtime, routing, ranges, block_m)
        rows = ExpertRows(len(records) // 3, top_k, order=order, records=records)
        hopper.launch_sorted(runtime, x, up, down, rows, block_m, results)
    combine_experts(runtime, results, routing, ranges, topk_weights, out, add_to is not None)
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
    check_tensor("x", x, (None, None), FLOAT_DTYPES, x.device)
    hidden = x.shape[1]
    w2.check("w2", (None, hidden, None), x)
    experts, intermediate = len(w2.codes), w2.k
    w13.check("w13", (experts, 2 * intermediate, hidden), x)
    check_biases(x, w13_bias, w2_bias, experts, 2 * intermediate)
    check_topk(x, topk_weights, topk_ids, activation, EXPERT_ACTIVATIONS, expert_map, add_to)
    if not (topk_ids.numel() and experts and (expert_map is None or len(expert_map))):
        return x.new_zeros(x.shape) if add_to is None else add_to
    return launch_quantised_experts(
        x, w13, w2, topk_weights, topk_ids,
        activation=activation, expert_map=expert_map, add_to=add_to, biases=(w13_bias, w2_bias),
    )  # fmt: skip


@replaceable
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
    """Compute `quantised_experts` for an x that is FP8 already, without checking the arguments."""
    return launch_quantised_experts(
        x, w13, w2, topk_weights, topk_ids,
        activation=activation, expert_map=expert_map, add_to=add_to, biases=(w13_bias, w2_bias),
    )  # fmt: skip
