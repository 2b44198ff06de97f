"""`gated_delta_net`: its checks and its launches."""

import torch

from vllm_plugin.ops.checks import check_tensor, checked_eps
from vllm_plugin.ops.linear_attention.chunked import (
    convolve_chunks_kernel,
    gate_chunks_kernel,
    scan_chunks_kernel,
    solve_chunks_kernel,
)
from vllm_plugin.ops.linear_attention.layer import DeltaNetWeights
from vllm_plugin.ops.linear_attention.plan import DeltaNetPlan
from vllm_plugin.ops.linear_attention.recurrent import (
    convolve_tokens_kernel,
    gate_tokens_kernel,
    update_states_kernel,
)
from vllm_plugin.ops.runtime import replaceable, runtime_for
from vllm_plugin.ops.shapes import FLOAT_DTYPES, ceil_div, next_power_of_2

GATES = ("silu", "sigmoid")


def _check(
    qkvz: torch.Tensor,
    ba: torch.Tensor,
    weights: DeltaNetWeights,
    history: torch.Tensor,
    states: torch.Tensor,
    plan: DeltaNetPlan,
) -> None:
    workspace = plan.workspace
    shape, device = workspace.shape, workspace.counts.device
    heads, sizes = shape.heads, (shape.value_size, shape.key_size)
    check_tensor(
        "qkvz", qkvz, (None, shape.channels + heads * sizes[0]), (workspace.dtype,), device
    )
    if len(qkvz) > workspace.max_tokens:
        raise ValueError(f"plan's workspace holds {workspace.max_tokens} tokens, not {len(qkvz)}")
    for name, tensor, expected in (
        ("ba", ba, (len(qkvz), 2 * heads)),
        ("weights.conv", weights.conv, (shape.channels, shape.conv_width)),
        ("weights.a_log", weights.a_log, (heads,)),
        ("weights.dt_bias", weights.dt_bias, (heads,)),
        ("weights.norm", weights.norm, sizes[:1]),
        ("states", states, (None, heads, *sizes)),
    ):
        check_tensor(name, tensor, expected, FLOAT_DTYPES, device)
    if not (weights.conv.is_contiguous() and states[:1].is_contiguous()):
        raise ValueError("weights.conv, and each block of states, must be contiguous")
    kept = len(states), shape.conv_width - 1 + workspace.drafts, shape.channels
    if history.shape != kept or history.dtype not in FLOAT_DTYPES or history.device != device:
        raise ValueError(f"history must be floats of shape {list(kept)} on {device}")
    if weights.gate not in GATES:
        raise ValueError(f"weights.gate must be one of {GATES}, not {weights.gate!r}")


@replaceable
def gated_delta_net(
    qkvz: torch.Tensor,
    ba: torch.Tensor,
    weights: DeltaNetWeights,
    history: torch.Tensor,
    states: torch.Tensor,
    plan: DeltaNetPlan,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Compute a gated delta net between its projections, and update its requests' blocks.

    That is the causal convolution and SiLU of q, k and v, the L2 norms of q and k, the delta rule,
    and the gated RMSNorm. It returns [tokens, heads * value_size], with zeros for padding.

    `history` is [blocks, conv_width - 1 + drafts, channels], with any strides, and holds the last
    inputs of the convolution. `states` is [blocks, heads, value_size, key_size].
    """
    _check(qkvz, ba, weights, history, states, plan)
    runtime, workspace, tokens = runtime_for("qkvz", qkvz), plan.workspace, len(qkvz)
    shape, tile, multiprocessors = workspace.shape, workspace.tile, runtime.limits.multiprocessors
    heads, eps, beta_scale = shape.heads, checked_eps(weights.eps), float(weights.beta_scale)
    if out is None:
        out = qkvz.new_empty((tokens, heads * shape.value_size))
    check_tensor("out", out, (tokens, heads * shape.value_size), (qkvz.dtype,), qkvz.device)
    if not out.is_contiguous():
        raise ValueError("out must be contiguous")
    if not tokens:
        return out

    sizes = {
        "KEY_HEADS": shape.key_heads, "GROUP": shape.group, "K": shape.key_size,
        "V": shape.value_size, "INTERLEAVED": shape.interleaved, "RECORD": workspace.short.shape[1],
        "BLOCK": shape.block, **runtime.launch_options,
    }  # fmt: skip
    of_history = {"WIDTH": shape.conv_width, "BLOCK_ROWS": next_power_of_2(history.shape[1])}
    strides = qkvz.stride(0), *history.stride()

    def grid(items: int, for_each_multiprocessor: int) -> tuple[int]:
        return (max(1, min(items, for_each_multiprocessor * multiprocessors)),)

    short = workspace.counts, workspace.short
    rows_each = 1 + workspace.drafts
    if not tile.chunk or plan.requests * rows_each >= tokens:
        rows_each = 0
    rows = plan.requests * rows_each or tokens
    parts = ceil_div(shape.value_size, tile.update_values)
    # Beside prompts, `requests` is a loose bound, and a program without work takes time too.
    updaters = ceil_div(tile.update_programs, 4 if plan.may_have_prompts else 1)
    convolved = qkvz.new_empty((rows, shape.channels), dtype=torch.float32)
    raw = convolved.new_empty((rows, out.shape[1]))
    convolve_tokens_kernel[grid(plan.requests * (2 * shape.key_heads + heads), 32)](
        qkvz, weights.conv, history, convolved, *short, rows_each, strides,
        **sizes, **of_history, num_warps=1, num_stages=1,
    )  # fmt: skip
    update_states_kernel[grid(plan.requests * heads * parts, updaters)](
        convolved, ba, weights.a_log, weights.dt_bias, states, raw, *short, rows_each,
        beta_scale, ba.stride(0), states.stride(0),
        **sizes, BLOCK_V=tile.update_values, num_warps=1, num_stages=1,
    )  # fmt: skip
    gate_tokens_kernel[grid(plan.requests * heads, 16)](
        qkvz, weights.norm, raw, out, *short, rows_each, tokens, eps, qkvz.stride(0),
        **sizes, GATE=weights.gate, num_warps=1, num_stages=1,
    )  # fmt: skip
    if not plan.may_have_prompts:
        return out

    operands = torch.float16 if qkvz.dtype == torch.bfloat16 else qkvz.dtype
    qkv = qkvz.new_empty((tokens, shape.channels), dtype=operands)
    matrices = qkv.new_empty((tokens, heads, 2, tile.chunk))
    decays = qkvz.new_empty((tokens, heads, 2), dtype=torch.float32)
    lists = workspace.counts, workspace.prompts, workspace.chunks
    chunks = workspace.most_chunks(tokens, plan.requests)
    convolve_chunks_kernel[grid(chunks * (2 * shape.key_heads + heads), 4)](
        qkvz, weights.conv, history, qkv, *lists, strides,
        **sizes, WIDTH=shape.conv_width, CHUNK=tile.chunk, num_warps=8, num_stages=1,
    )  # fmt: skip
    solve_chunks_kernel[grid(chunks * heads, 4)](
        qkv, ba, weights.a_log, weights.dt_bias, matrices, decays, *lists, beta_scale, ba.stride(0),
        **sizes, CHUNK=tile.chunk, num_warps=4, num_stages=1,
    )  # fmt: skip
    parts = ceil_div(shape.value_size, tile.scan_values)
    scan_chunks_kernel[grid(plan.requests * heads * parts, 2)](
        qkvz, qkv, matrices, decays, history, states, out, *lists[:2], strides, states.stride(0),
        **sizes, **of_history, CHUNK=tile.chunk, BLOCK_V=tile.scan_values,
        num_warps=tile.scan_warps, num_stages=tile.scan_stages,
    )  # fmt: skip
    gate_chunks_kernel[grid(chunks * heads, 8)](
        qkvz, weights.norm, out, *lists, eps, qkvz.stride(0),
        **sizes, GATE=weights.gate, CHUNK=tile.chunk, num_warps=8, num_stages=1,
    )  # fmt: skip
    return out
