"""`fused_experts`: its argument checks and its launches."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from vllm_plugin.ops.checks import INDEX_DTYPES, check_tensor
from vllm_plugin.ops.lora.adapters import Adapters, check_adapters
from vllm_plugin.ops.lora.epilogue import NO_EXPANSION, Expansion
from vllm_plugin.ops.lora.shrink import launch_grouped_shrink
from vllm_plugin.ops.moe import gemv, grouped
from vllm_plugin.ops.moe.gate_up import UNGATED, UNQUANTISED_ACTIVATIONS
from vllm_plugin.ops.moe.tiles import ExpertTile
from vllm_plugin.ops.runtime import Runtime, replaceable, runtime_for
from vllm_plugin.ops.shapes import FLOAT_DTYPES, ExpertsShape, ceil_div, next_power_of_2

_Routing = tuple[torch.Tensor, torch.Tensor | None]  # the top-k ids, and the expert map


class _Call(NamedTuple):
    x: torch.Tensor
    w13: torch.Tensor
    w2: torch.Tensor
    w13_bias: torch.Tensor | None
    w2_bias: torch.Tensor | None
    routing: _Routing
    input_weights: torch.Tensor | None  # The top-k weights are either these
    output_weights: torch.Tensor | None  # or these.
    intermediate: torch.Tensor
    out: torch.Tensor
    activation: str
    up_offset: int  # in rows of w13, from a gate to its up row; 0 without a gate
    add: bool
    id_ranges: dict[str, int]
    adapters: tuple[Adapters, Adapters] | None


def _tile_options(tile: ExpertTile, runtime: Runtime) -> dict[str, Any]:
    sizes = {"BLOCK_N": tile.columns, "BLOCK_K": tile.depth}
    return {**sizes, "num_warps": tile.warps, "num_stages": tile.stages, **runtime.launch_options}


def _launch_gemv(
    runtime: Runtime, shape: ExpertsShape, up: ExpertTile, down: ExpertTile, call: _Call
) -> None:
    tokens, top_k = call.routing[0].shape
    sizes = {**call.id_ranges, "TOP_K": top_k, "HIDDEN": shape.hidden, "INTERMEDIATE": shape.inner}
    gemv.gate_up_gemv_kernel[(ceil_div(shape.inner, up.columns), tokens * top_k)](
        call.x, call.w13, call.w13_bias, *call.routing, call.input_weights, call.intermediate,
        call.x.stride(0), call.w13.stride()[:2],
        ACTIVATION=call.activation, UP_OFFSET=call.up_offset, **sizes, **_tile_options(up, runtime),
    )  # fmt: skip
    gemv.down_gemv_kernel[(ceil_div(shape.hidden, down.columns), tokens)](
        call.intermediate, call.w2, call.w2_bias, *call.routing, call.output_weights, call.out,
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
    weights: torch.Tensor | None,
    out: torch.Tensor,
    add: bool,
) -> None:
    """Write each token's weighted sum of `results` to `out` or, with `add`, add it there."""
    tokens, hidden = out.shape
    tile = runtime.tiles.rows(hidden, tokens, runtime.limits, whole=False)
    # Left to itself, ptxas keeps to 32 registers, and waits for each result before the next load.
    limit = {"maxnreg": 96} if runtime.limits.arch.startswith("sm_") else {}
    grouped.combine_experts_kernel[(ceil_div(tokens, tile.rows), ceil_div(hidden, tile.columns))](
        results, *routing, weights, out, tokens, out.stride(0),
        **id_ranges, TOP_K=routing[0].shape[1], HIDDEN=hidden, ADD=add,
        BLOCK_M=tile.rows, BLOCK_N=tile.columns, num_warps=tile.warps, **runtime.launch_options,
        **limit,
    )  # fmt: skip


def _launch_grouped(
    runtime: Runtime, shape: ExpertsShape, up: ExpertTile, down: ExpertTile, call: _Call
) -> None:
    order, tiles = sort_by_expert(runtime, call.routing, call.id_ranges, up.rows)
    records, results = len(tiles) // 3, call.x.new_empty((len(order), shape.hidden))
    w13_adapters, w2_adapters = call.adapters or (None, None)
    first = call.x, call.w13, call.w13_bias, call.input_weights, w13_adapters
    second = call.intermediate, call.w2, call.w2_bias, None, w2_adapters
    for tile, (source, weight, bias, input_weights, adapters), target, activation, up_offset in (
        (up, first, call.intermediate, call.activation, call.up_offset),
        (down, second, results, None, 0),
    ):
        expansion = NO_EXPANSION
        if adapters is not None:
            lora_tile = runtime.tiles.lora(up.rows, source.dtype, runtime.limits)
            shrunk = launch_grouped_shrink(
                runtime, replace(lora_tile, rows=up.rows, depth=tile.depth), source, adapters.a,
                adapters.slots, order, tiles, by_token=activation is not None,
            )  # fmt: skip
            expansion = Expansion.of(shrunk, adapters.b, adapters.slots)
        grouped.grouped_matmul_kernel[(records * ceil_div(target.shape[1], tile.columns),)](
            source, weight, bias, input_weights, order, tiles, target,
            source.stride(0), weight.stride()[:2], expansion.lora, RANK=expansion.rank,
            TOP_K=shape.top_k, N=target.shape[1], K=source.shape[1],
            ACTIVATION=activation, UP_OFFSET=up_offset, BLOCK_M=up.rows,
            **_tile_options(tile, runtime),
        )  # fmt: skip
    combine_experts(
        runtime, results, call.routing, call.id_ranges, call.output_weights, call.out, call.add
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


def check_biases(
    x: torch.Tensor,
    w13_bias: torch.Tensor | None,
    w2_bias: torch.Tensor | None,
    experts: int,
    w13_rows: int,
) -> None:
    for name, bias, size in ("w13_bias", w13_bias, w13_rows), ("w2_bias", w2_bias, x.shape[1]):
        if bias is not None:
            check_tensor(name, bias, (experts, size), (x.dtype,), x.device)


@replaceable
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
    """Compute the weighted sum of each token's MLPs, for x of [tokens, hidden].

    w13 is [experts, 2 * intermediate, hidden], gate first, and w2 [experts, hidden, intermediate].
    Their biases are [experts, N]. If `interleaved`, the rows of gate and up alternate in w13 and
    its bias. With the activation "relu2_no_mul" there is no gate, and w13 has half the rows.
    With `weight_on_input`, a top-k weight multiplies the expert's input instead of its result.

    `expert_map` turns an id into an index into those. An id or an index out of range, such as -1,
    adds nothing. With `add_to`, the result is added to that tensor in place, and it is returned.

    `adapters` are LoRA's for w13 and w2. Those for w13 have one part, with rows in w13's order,
    or two: gate and up.
    """
    device, dtypes = x.device, (x.dtype,)
    check_tensor("x", x, (None, None), FLOAT_DTYPES, device)
    runtime = runtime_for("x", x)
    tokens, hidden = x.shape
    check_tensor("w2", w2, (None, hidden, None), dtypes, device)
    experts, _, intermediate = w2.shape
    check_topk(x, topk_weights, topk_ids, activation, UNQUANTISED_ACTIVATIONS, expert_map, add_to)
    is_gated = activation != UNGATED
    if interleaved and not is_gated:
        raise ValueError(f"interleaved needs a gated activation, not {activation!r}")
    w13_rows = (1 + is_gated) * intermediate
    check_tensor("w13", w13, (experts, w13_rows, hidden), dtypes, device)
    check_biases(x, w13_bias, w2_bias, experts, w13_rows)
    if adapters is not None:
        check_adapters(adapters[0], x, w13_rows, hidden, experts, "adapters[0]")
        check_adapters(adapters[1], x, hidden, intermediate, experts, "adapters[1]")
        if [part.shape[2] for part in adapters[0].b] not in ([w13_rows], [intermediate] * 2):
            raise ValueError("adapters[0] must have one part, or one for gate and one for up")
    ids = experts if expert_map is None else expert_map.shape[0]
    if not (topk_ids.numel() and w2.numel() and ids):
        return x.new_zeros(x.shape) if add_to is None else add_to

    w13_bias, w2_bias = (
        bias if bias is None else bias.contiguous() for bias in (w13_bias, w2_bias)
    )
    weights = topk_weights.contiguous()
    call = _Call(
        x, w13, w2, w13_bias, w2_bias, (topk_ids.contiguous(), expert_map),
        weights if weight_on_input else None, None if weight_on_input else weights,
        x.new_empty((topk_ids.numel(), intermediate)),
        x.new_empty(x.shape) if add_to is None else add_to,
        activation, 1 if interleaved else w13_rows - intermediate,
        add_to is not None, {"IDS": ids, "EXPERTS": experts}, adapters,
    )  # fmt: skip
    shape = ExpertsShape(experts, hidden, intermediate, topk_ids.shape[1], x.dtype)
    if adapters is not None:  # Only the grouped kernel expands.
        tokens = max(tokens, 16)
    up, down = runtime.tiles.experts(shape._replace(experts=ids), tokens, runtime.limits)
    (_launch_gemv if up.rows == 1 else _launch_grouped)(runtime, shape, up, down, call)
    return call.out
