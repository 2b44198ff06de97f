"""`paged_attention`: its argument checks and its launches."""

import torch

from vllm_plugin.ops.checks import check_caches, check_tensor
from vllm_plugin.ops.paged.kernel import Constants, attention_kernel
from vllm_plugin.ops.paged.merge import merge_kernel
from vllm_plugin.ops.paged.plan import AttentionPlan, check_lengths, plan_attention
from vllm_plugin.ops.runtime import Runtime, replaceable, runtime_for
from vllm_plugin.ops.shapes import FLOAT_DTYPES, AttentionShape, ceil_div, padded_head_size


def _launch(
    runtime: Runtime,
    plan: AttentionPlan,
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor,
    scale: float,
    softcap: float | None,
    sinks: torch.Tensor | None,
    slopes: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    shape = plan.shape
    k_strides, v_strides = k_cache.stride(), v_cache.stride()
    v_columns = padded_head_size(shape.value_size)
    for work in plan.passes:
        buffers, tile = work.buffers, work.buffers.tile
        constants = Constants(
            shape.kv_heads, shape.group, shape.head_size, shape.value_size, shape.window,
            k_cache.shape[1], k_strides[0], k_strides[1], v_strides[0], v_strides[1],
            tile.rows, tile.keys, padded_head_size(shape.head_size), v_columns,
            tile.lookahead, tile.unmasked_loop,
        )  # fmt: skip
        attention_kernel[(work.max_items * shape.kv_heads,)](
            q, k_cache, v_cache, out, block_table, sinks, slopes,
            buffers.items, buffers.partials, buffers.log_sums, scale, softcap,
            q.stride()[:2], out.stride()[:2], k_strides[2], v_strides[2],
            block_table.stride(0), constants, **tile.options, **runtime.launch_options,
        )  # fmt: skip
        if work.max_merges:
            merge = buffers.merge_tile
            merge_kernel[(ceil_div(work.max_rows, merge.rows), shape.kv_heads, work.max_merges)](
                out, sinks, buffers.merges, buffers.partials, buffers.log_sums, out.stride()[:2],
                KV_HEADS=shape.kv_heads, GROUP=shape.group, VALUE_SIZE=shape.value_size,
                TILE_ROWS=tile.rows, ROWS=merge.rows, PARTS=merge.parts, V_COLUMNS=v_columns,
                num_warps=merge.warps, num_stages=1, **runtime.launch_options,
            )  # fmt: skip


@replaceable
def paged_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    max_query_len: int,
    max_seq_len: int,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    k_scale: torch.Tensor | float | None = None,
    v_scale: torch.Tensor | float | None = None,
    plan: AttentionPlan | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Causal attention of a ragged batch over a paged cache; returns [tokens, heads, d_v].

    q is [tokens, heads, d], k_cache [blocks, block_size, kv_heads, d], and v_cache likewise with
    d_v. seq_lens includes the new tokens. `window` counts the keys that a query sees, itself
    included. `sinks` and `alibi_slopes` have one entry a head. Rows of no request, or of a request
    without keys, come out as zeros. The scales belong to quantised caches; a cache of q's dtype
    ignores them. `plan` comes from `plan_attention`; None makes one here.
    """
    device = q.device
    check_tensor("q", q, (None, None, None), FLOAT_DTYPES, device)
    runtime = runtime_for("q", q)
    check_caches(k_cache, v_cache, q)
    check_lengths(query_start_loc, seq_lens, device)
    tokens, heads, head_size = q.shape
    requests, value_size = seq_lens.shape[0], v_cache.shape[3]
    check_tensor("block_table", block_table, (requests, None), (torch.int32,), device)
    shape = AttentionShape(heads, k_cache.shape[2], head_size, value_size, q.dtype, window)
    for name, per_head in ("sinks", sinks), ("alibi_slopes", alibi_slopes):
        if per_head is not None:
            check_tensor(name, per_head, (heads,), FLOAT_DTYPES, device)
    if not scale > 0:
        raise ValueError(f"scale must be positive, not {scale}")
    if softcap is not None and not softcap > 0:
        raise ValueError(f"softcap must be positive, or None, not {softcap}")
    if out is None:
        out = q.new_empty((tokens, heads, value_size))
    else:
        check_tensor("out", out, (tokens, heads, value_size), (q.dtype,), device)

    if plan is None:
        plan = plan_attention(
            query_start_loc,
            seq_lens,
            shape,
            num_tokens=tokens,
            max_query_len=max_query_len,
            max_seq_len=max_seq_len,
        )
    made_for = (plan.shape, plan.num_tokens, plan.num_requests, plan.device)
    if made_for != (shape, tokens, requests, device):
        raise ValueError(
            f"plan was made for (shape, tokens, requests, device) = {made_for}, "
            f"not {(shape, tokens, requests, device)}"
        )
    softcap = None if softcap is None else float(softcap)
    _launch(
        runtime, plan, q, k_cache, v_cache, block_table,
        float(scale), softcap, sinks, alibi_slopes, out,
    )  # fmt: skip
    return out
