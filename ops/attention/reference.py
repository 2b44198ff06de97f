"""Paged attention in plain float64 torch, for checking the kernels."""

import torch


def paged_attention(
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
) -> torch.Tensor:
    """Compute paged attention in float64, one request at a time."""
    tokens, heads, _ = q.shape
    _, block_size, kv_heads, value_size = v_cache.shape
    out = q.new_zeros((tokens, heads, value_size), dtype=torch.float64)
    starts = query_start_loc.tolist()
    for request, seq_len in enumerate(seq_lens.tolist()):
        start, end = starts[request : request + 2]
        if start == end or not seq_len:
            continue
        position = torch.arange(seq_len - (end - start), seq_len, device=q.device)
        first_key = max(0, int(position[0]) - window + 1) if window else 0
        key = torch.arange(first_key, seq_len, device=q.device)
        where = block_table[request, key // block_size].long(), key % block_size
        k = k_cache[where].double().repeat_interleave(heads // kv_heads, dim=1)
        v = v_cache[where].double().repeat_interleave(heads // kv_heads, dim=1)

        logits = torch.einsum("qhd,khd->hqk", q[start:end].double(), k) * scale
        distance = position[:, None] - key[None, :]
        if softcap is not None:
            logits = softcap * torch.tanh(logits / softcap)
        if alibi_slopes is not None:
            logits -= alibi_slopes.double()[:, None, None] * distance
        if causal:
            logits.masked_fill_((distance < 0) | (distance >= (window or seq_len)), -torch.inf)
        if sinks is not None:
            logits = torch.cat(
                [logits, sinks.double()[:, None, None].expand(-1, end - start, 1)], 2
            )
        out[start:end] = torch.einsum("hqk,khd->qhd", logits.softmax(2)[..., : len(key)], v)
    return out
