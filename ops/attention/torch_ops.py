"""Attention, its plan and its cache write on torch."""

import torch

from vllm_plugin.ops.attention.plan import (
    AttentionPlan,
    AttentionWorkspace,
    Pass,
    Source,
    checked_workspace,
)
from vllm_plugin.ops.attention.records import RECORD_WIDTH
from vllm_plugin.ops.attention.reference import attend
from vllm_plugin.ops.fp8 import Scale, as_stored
from vllm_plugin.ops.matmul.reference import quantise, round_to_fp8
from vllm_plugin.ops.precision import widen
from vllm_plugin.ops.shapes import FP8, AttentionShape


def store_at_slots(
    cache: torch.Tensor, slot_mapping: torch.Tensor, values: torch.Tensor, scale: Scale
) -> None:
    """Store each token's values at its slot of [blocks, block_size, ...], if that has the slot."""
    blocks, block_size = cache.shape[:2]
    tokens = ((slot_mapping >= 0) & (slot_mapping < blocks * block_size)).nonzero()[:, 0]
    slots, values = slot_mapping[tokens].long(), values[tokens]
    if cache.dtype == FP8:
        values = round_to_fp8(widen(values) / (1 if scale is None else scale))
    as_stored(cache)[slots // block_size, slots % block_size] = as_stored(values.to(cache.dtype))


def write_kv_cache(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    *,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> None:
    store_at_slots(k_cache, slot_mapping, k, k_scale)
    store_at_slots(v_cache, slot_mapping, v, v_scale)


def _work_tiles(
    starts: list[int], seq_lens: list[int], shape: AttentionShape, block_m: int, causal: bool
) -> list[list[int]]:
    """List the records of `records.py`: one work tile for each query tile, with all its keys."""
    records = []
    for request, seq_len in enumerate(seq_lens):
        start, query_len = starts[request], starts[request + 1] - starts[request]
        context = seq_len - causal * query_len
        for first_row in range(0, query_len * shape.group, block_m):
            last_query = min((first_row + block_m - 1) // shape.group, query_len - 1)
            key_end = max(min(context + last_query + 1, seq_len), 0)
            key_start = 0
            if shape.window is not None:
                key_start = max(context + first_row // shape.group - shape.window + 1, 0)
            records.append([start, query_len, first_row, -1, request, context, key_start, key_end])
    return records


def plan_attention(
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    shape: AttentionShape,
    *,
    num_tokens: int,
    max_query_len: int,
    max_seq_len: int,
    causal: bool = True,
    workspace: AttentionWorkspace | None = None,
    block_table: torch.Tensor | None = None,
) -> AttentionPlan:
    """Plan one pass on the host, for the attention kernel, without split-KV or shared prefixes."""
    workspace = checked_workspace(
        query_start_loc, seq_lens, shape, num_tokens, max_query_len, causal, workspace
    )
    decodes = workspace.decodes and max_query_len <= workspace.decode_query_len
    buffers = workspace.decode if decodes else workspace.prefill
    # The padding tokens are one more request, without keys, so their output is zeroed.
    starts, lengths = [*query_start_loc.tolist(), num_tokens], [*seq_lens.tolist(), 0]
    records = _work_tiles(starts, lengths, shape, buffers.tile.rows, causal)
    header = [len(records)] + [0] * (RECORD_WIDTH - 1)
    table = torch.tensor([header, *records], dtype=torch.int32, device="cpu")
    buffers.work_tiles[: len(table)].copy_(table)

    workspace.plans_made += 1
    passes = (Pass(buffers, buffers.tile, buffers.work_tiles, len(records)),) if records else ()
    sources = Source.of("query_start_loc", query_start_loc), Source.of("seq_lens", seq_lens)
    return AttentionPlan(
        shape, workspace.device, num_tokens, len(seq_lens), causal, passes, None,
        workspace, workspace.plans_made, sources,
    )  # fmt: skip


def _merged(
    result: torch.Tensor, lse: torch.Tensor, earlier: torch.Tensor, earlier_lse: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Merge attention over two sets of keys. A row without keys may hold anything."""
    total = torch.logaddexp(lse, widen(earlier_lse))

    def share(part: torch.Tensor, part_lse: torch.Tensor) -> torch.Tensor:
        weighted = widen(part) * (part_lse - total).exp()[..., None]
        return weighted.masked_fill((part_lse == -torch.inf)[..., None], 0)

    return share(result, lse) + share(earlier, earlier_lse), total


def paged_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor | None,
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
    k_scale: Scale = None,
    v_scale: Scale = None,
    plan: AttentionPlan | None = None,
    out: torch.Tensor | None = None,
    causal: bool = True,
    q_rest: torch.Tensor | None = None,
    k_rest: torch.Tensor | None = None,
    log_sums: torch.Tensor | None = None,
    out_scales: torch.Tensor | None = None,
) -> torch.Tensor:
    if v_cache is None:
        v_cache, v_scale = k_cache, k_scale
    result, lse = attend(
        q if q_rest is None else torch.cat([q, q_rest], 2), k_cache, v_cache,
        block_table, query_start_loc, seq_lens,
        scale=scale, window=window, softcap=softcap, sinks=sinks, alibi_slopes=alibi_slopes,
        causal=causal, k_scale=k_scale, v_scale=v_scale, k_rest=k_rest,
    )  # fmt: skip
    if log_sums is not None:
        result, lse = _merged(result, lse, result if out is None else out, log_sums)
        log_sums.copy_(lse)
    if out_scales is None:
        result = result.to(q.dtype)
    else:
        group = result.shape[1] * result.shape[2] // out_scales.shape[1]
        codes, scales = quantise(result.flatten(1), group)
        result = codes.view(result.shape)
        out_scales.copy_(scales)
    return result if out is None else out.copy_(result)
