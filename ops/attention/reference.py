"""Paged attention's formula in plain torch, unrounded."""

from collections.abc import Iterator
from typing import Any

import torch

from vllm_plugin.ops.fp8 import Scale, as_stored
from vllm_plugin.ops.precision import wide_dtype, widen
from vllm_plugin.ops.shapes import FP8, MIN_NORMAL

_QUERIES_AT_ONCE = 512  # The logits of a whole long prompt would take gigabytes.


def _read(cache: torch.Tensor, where: tuple[torch.Tensor, ...], scale: Scale) -> torch.Tensor:
    """Return the numbers at (blocks, offsets) of a cache, as [kv_heads, 1, keys, d]."""
    values = widen(as_stored(cache)[where].view(cache.dtype)).transpose(0, 1)[:, None]
    return values * scale if cache.dtype == FP8 and scale is not None else values


def _query_runs(
    query_start_loc: torch.Tensor, seq_lens: torch.Tensor
) -> Iterator[tuple[int, slice, int, int]]:
    """Yield (request, its tokens or some of them, the first one's position, its length)."""
    starts = query_start_loc.tolist()
    for request, seq_len in enumerate(seq_lens.tolist()):
        start, end = starts[request : request + 2]
        for first in range(start, end, _QUERIES_AT_ONCE) if seq_len else ():
            tokens = slice(first, min(first + _QUERIES_AT_ONCE, end))
            yield request, tokens, seq_len - (end - first), seq_len


def attend(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    causal: bool = True,
    k_scale: Scale = None,
    v_scale: Scale = None,
    k_rest: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return attention's output and each row's log-sum-exp. q includes `k_rest`'s channels."""
    (_, heads, _), (_, block_size, kv_heads, value_size) = q.shape, v_cache.shape
    out = q.new_zeros((len(q), heads, value_size), dtype=wide_dtype())
    lse, by_head = out.new_full(q.shape[:2], -torch.inf), (kv_heads, heads // kv_heads, 1, 1)
    for request, tokens, first, seq_len in _query_runs(query_start_loc, seq_lens):
        position = torch.arange(first, first + tokens.stop - tokens.start, device=q.device)
        key = torch.arange(max(0, first - window + 1) if window else 0, seq_len, device=q.device)
        where = block_table[request, key // block_size].long(), key % block_size
        parts = [_read(part, where, k_scale) for part in (k_cache, k_rest) if part is not None]
        queries = widen(q[tokens]).transpose(0, 1).unflatten(0, by_head[:2])

        logits = queries @ torch.cat(parts, 3).mT * scale  # [kv_heads, group, queries, keys]
        distance = position[:, None] - key[None, :]
        if softcap is not None and softcap <= torch.finfo(logits.dtype).max:
            softcap = max(softcap, MIN_NORMAL)
            logits = softcap * torch.tanh(logits / softcap)
        if alibi_slopes is not None:
            logits -= widen(alibi_slopes).reshape(by_head) * distance
        if causal:
            unseen = (distance < 0) | (distance >= min(window or seq_len, seq_len))
            logits.masked_fill_(unseen, -torch.inf)
        if sinks is not None:
            sink = (
                widen(sinks).nan_to_num(torch.nan).reshape(by_head).expand(-1, -1, len(position), 1)
            )
            logits = torch.cat([logits, sink], 3)
        sums = logits.logsumexp(3, keepdim=True)
        weights = logits.softmax(3).masked_fill(sums == -torch.inf, 0)[..., : len(key)]
        out[tokens] = (weights @ _read(v_cache, where, v_scale)).flatten(0, 1).transpose(0, 1)
        lse[tokens] = sums.flatten(0, 1)[..., 0].T
    return out, lse


def paged_attention(*tensors: torch.Tensor, **options: Any) -> torch.Tensor:
    """Return the output of `attend`."""
    return attend(*tensors, **options)[0]
