"""`fused_experts`: its argument checks and its launches."""

from typing import Any, NamedTuple

import torch

from vllm_plugin.ops.activation.kernels import ACTIVATIONS
from vllm_plugin.ops.checks import INDEX_DTYPES, check_tensor
from vllm_plugin.ops.moe import gemv, grouped
from vllm_plugin.ops.moe.tiles import ExpertTile
from vllm_plugin.ops.runtime import Runtime, replaceable, runtime_for
from vllm_plugin.ops.shapes import FLOAT_DTYPES, ExpertsShape, ceil_div, next_power_of_2

_Routing = tuple[torch.Tensor, torch.Tensor | None]  # the top-k ids, and the expert map


class _Call(NamedTuple):
    x: torch.Tensor
    w13: torch.Tensor
    w2: torch.Tensor
    routing: _Routing
    weights: torch.Tensor
    intermediate: torch.Tensor
    out: torch.Tensor
    activation: str
    add: bool
    id_ranges: dict[str, int]


def _tile_options(tile: ExpertTile, runtime: Runtime) -> dict[str, Any]:
    sizes = {"BLOCK_N": tile.columns, "BLOCK_K": tile.depth}
    return {**sizes, "num_warps": tile.warps, "num_stages": tile.stages, **runtime.launch_options}


def _launch_gemv(
    runtime: Runtime, shape: ExpertsShape, up: ExpertTile, down: ExpertTile, call: _Call
) -> None:
    tokens, top_k = call.weights.shape
    sizes = {**call.id_ranges, "TOP_K": top_k, "HIDDEN": shape.hidden, "INTERMEDIATE": shape.inner}
    gemv.gate_up_gemv_kernel[(ceil_div(shape.inner, up.columns), tokens * top_k)](
        call.x, call.w13, *call.routing, call.intermediate, call.x.stride(0), call.w13.stride()[:2],
        ACTIVATION=call.activation, **sizes, **_tile_options(up, runtime),
    )  # fmt: skip
    gemv.down_gemv_kernel[(ceil_div(shape.hidden, down.columns), tokens)](
        call.intermediate, call.w2, *call.routing, call.weights, call.out,
        call.out.stride(0), call.w2.stride()[:2],
        ADD=call.add, BLOCK_TOP_K=next_power_of_2(top_k), **sizes, **_tile_options(down, runtime),
    )  # fmt: skip


def sort_by_expert(
    runtime: Runtime, routing: _Routing, id_ranges: dict[str, int], block_m: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the top-k indices sorted by expert, and the records of M tiles of `block_m`."""
    ids, experts = routing[0], id_ranges["EXPERTS"]
    records = grouped.max_tiles(ids.numel(), experts, block_m)
    order, tiles = (ids.new_empty(size, dtype=torch.int32) for size in (ids.numel(), 3 * records))
    chunk, warps = (2048, 8) if block_m < 128 else (8192, 16)
    grouped.sort_by_expert_kernel[(experts,)](
        *routing, order, tiles, ids.numel(), records, block_m,
        **id_ranges, CHUNK=chunk, num_warps=warps, **runtime.launch_options,
    )  # fmt: skip
    return order, tiles


def combine_experts(
    runtime: Runtime,
    results: torch.Tensor,
    routing: _Routing,
    id_ranges: dict[str, int],
    weights: torch.Tensor,
    out: torch.Tensor,
    add: bool,
) -> None:
    """Write each token's weighted sum of `results` to `out` or, with `add`, add it there."""
    tokens, hidden = out.shape
    tile = runtime.tiles.rows(hidden, tokens, runtime.limits, whole=False)
    grouped.combine_experts_kernel[(ceil_div(tokens, tile.rows), ceil_div(hidden, tile.columns))](
        results, *routing, weights, out, tokens, out.stride(0),
        **id_ranges, TOP_K=weights.shape[1], HIDDEN=hidden, ADD=add,
        BLOCK_M=tile.rows, BLOCK_N=tile.columns, num_warps=tile.warps, **runtime.launch_options,
    )  # fmt: skip


def _launch_grouped(
    runtime: Runtime, shape: ExpertsShape, up: ExpertTile, down: ExpertTile, call: _Call
) -> None:
    order, tiles = sort_by_expert(runtime, call.routing, call.id_ranges, up.rows)
    records, results = len(tiles) // 3, call.x.new_empty((len(order), shape.hidden))
    for tile, source, weight, target, activation in (
        (up, call.x, call.w13, call.intermediate, call.activation),
        (down, call.intermediate, call.w2, results, None),
    ):
        grouped.grouped_matmul_kernel[(records * ceil_div(target.shape[1], tile.columns),)](
            source, weight, order, tiles, target, source.stride(0), weight.stride()[:2],
            TOP_K=shape.top_k, N=target.shape[1], K=source.shape[1],
            ACTIVATION=activation, BLOCK_M=up.rows, **_tile_options(tile, runtime),
        )  # fmt: skip
    combine_experts(
        runtime, results, call.routing, call.id_ranges, call.weights, call.out, call.add
    )


def check_topk(
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    activation: str,
    activations: tuple[str, ...],
    expert_map: torch.Tensor | None,
    add_to: torch.Tensor | None,
) -> None:
    """Check the arguments that do not depend on how the experts' weights are stored."""
    check_tensor("topk_ids", topk_ids, (x.shape[0], None), INDEX_DTYPES, x.device)
    check_tensor("topk_weights", topk_weights, topk_ids.shape, FLOAT_DTYPES, x.device)
    if activation not in activations:
        raise ValueError(f"activation must be one of {activations}, not {activation!r}")
    if expert_map is not None:
        check_tensor("expert_map", expert_map, (None,), INDEX_DTYPES, x.device)
    if add_to is not None:
        check_tensor("add_to", add_to, x.shape, (x.dtype,), x.device)


@replaceable
def fused_experts(
    x: torch.Tensor,
    w13: torch.Tensor,
    w2: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    activation: str = "silu",
    expert_map: torch.Tensor | None = None,
    add_to: torch.Tensor | None = None,
) -> torch.Tensor:
    """Compute the weighted sum of each token's gated MLPs, for x of [tokens, hidden].

    w13 is [experts, 2 * intermediate, hidden], gate first, and w2 [experts, hidden, intermediate].
    `expert_map` turns an id into an index into those. An id or an index out of range, such as -1,
    adds nothing. With `add_to`, the result is added to that tensor in place, and it is returned.
    """
    device, dtypes = x.device, (x.dtype,)
    check_tensor("x", x, (None, None), FLOAT_DTYPES, device)
    runtime = runtime_for("x", x)
    tokens, hidden = x.shape
    check_tensor("w2", w2, (None, hidden, None), dtypes, device)
    experts, _, intermediate = w2.shape
    check_tensor("w13", w13, (experts, 2 * intermediate, hidden), dtypes, device)
    check_topk(x, topk_weights, topk_ids, activation, ACTIVATIONS, expert_map, add_to)
    ids = experts if expert_map is None else expert_map.shape[0]
    if not (topk_ids.numel() and w2.numel() and ids):
        return x.new_zeros(x.shape) if add_to is None else add_to

    call = _Call(
        x, w13, w2, (topk_ids.contiguous(), expert_map), topk_weights.contiguous(),
        x.new_empty((topk_ids.numel(), intermediate)),
        x.new_empty(x.shape) if add_to is None else add_to,
        activation, add_to is not None, {"IDS": ids, "EXPERTS": experts},
    )  # fmt: skip
    shape = ExpertsShape(experts, hidden, intermediate, topk_ids.shape[1], x.dtype)
    up, down = runtime.tiles.experts(shape._replace(experts=ids), tokens, runtime.limits)
    (_launch_gemv if up.rows == 1 else _launch_grouped)(runtime, shape, up, down, call)
    return call.out
