"""The launches of quantised experts, whose input may be rounded already."""

import torch

from vllm_plugin.ops.matmul.activation_quant import AnyRows, room_to_round_into
from vllm_plugin.ops.matmul.fused_quant import can_chain, pays_in_portable_tiles
from vllm_plugin.ops.matmul.quantised.launch import Rows, launch_product
from vllm_plugin.ops.matmul.quantised.tiles import LEAST_FP8_TILE, TILE_ROWS, tile_rows
from vllm_plugin.ops.moe.fused import group_picks, sum_picks
from vllm_plugin.ops.quantised.weights import QuantisedWeight
from vllm_plugin.ops.runtime import runtime_for


def _load(picks: int, ids: int) -> float:
    """Twice an expert's average, since tokens are not spread evenly."""
    return 2 * picks / ids


def experts_take_rounded(w13: QuantisedWeight, like: torch.Tensor, top_k: int, ids: int) -> bool:
    """Whether they would themselves round as many tokens as `like` has."""
    runtime = runtime_for("x", like)
    size = tile_rows(_load(len(like) * top_k, ids), like.dtype, runtime.limits)
    return size >= LEAST_FP8_TILE and can_chain(runtime, w13)


def multiply_experts(
    x: AnyRows,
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
    """`quantised_experts`, unchecked."""
    runtime, experts, inner, hidden = runtime_for("x", x), len(w2.codes), w2.depth, w13.depth
    choices, shares = (topk_ids.contiguous(), expert_map), topk_weights.contiguous()
    picks, ids = topk_ids.numel(), experts if expert_map is None else len(expert_map)
    ranges, sizes = {"IDS": ids, "EXPERTS": experts}, (ids, experts, topk_ids.shape[1])
    gated: AnyRows | None = None
    if len(x) == 1:
        rows = Rows(TILE_ROWS[0], picks, (*choices, None, None), *sizes)
    else:
        size = tile_rows(load := _load(picks, ids), x.dtype, runtime.limits)
        if size >= LEAST_FP8_TILE and w13.fp8_inputs and pays_in_portable_tiles(runtime, w2, load):
            size, gated = LEAST_FP8_TILE, room_to_round_into(x, picks, inner)
        order, records = group_picks(runtime, choices, ranges, size)
        rows = Rows(size, len(records) // 3, (None, None, order, records), *sizes)
    results = torch.empty((picks, hidden), dtype=x.dtype, device=x.device)
    if gated is None:
        gated = results.new_empty((picks, inner))
    w13_bias, w2_bias = (bias if bias is None else bias.contiguous() for bias in biases)
    launch_product(runtime, rows, x, w13, w13_bias, activation, gated)
    launch_product(runtime, rows, gated, w2, w2_bias, None, results)
    out = results.new_empty((len(x), hidden)) if add_to is None else add_to
    sum_picks(runtime, results, choices, ranges, shares, out, add_to is not None)
    return out
