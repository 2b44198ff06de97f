"""What each op computes, in plain float64 torch. For checking kernels; nothing serves on these."""

import torch
import torch.nn.functional as F


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor | None, eps: float, *, weight_offset: float = 0.0
) -> torch.Tensor:
    scale = None if weight is None else weight.double() + weight_offset
    return F.rms_norm(x.double(), x.shape[-1:], scale, eps)


def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.double().chunk(2, dim=-1)
    return F.silu(gate) * up


def gelu_and_mul(x: torch.Tensor, *, approximate: str = "none") -> torch.Tensor:
    gate, up = x.double().chunk(2, dim=-1)
    return F.gelu(gate, approximate=approximate) * up


def rotate(
    positions: torch.Tensor, x: torch.Tensor, cos_sin_cache: torch.Tensor, *, neox: bool = True
) -> torch.Tensor:
    """Each pair of channels is a complex number, multiplied by cos + i sin."""
    turn = torch.complex(*cos_sin_cache.double()[positions.long(), None].chunk(2, dim=-1))
    pairs = turn.shape[-1]
    first = slice(0, pairs) if neox else slice(0, 2 * pairs, 2)
    second = slice(pairs, 2 * pairs) if neox else slice(1, 2 * pairs, 2)
    out = x.to(torch.float64, copy=True)
    turned = torch.complex(out[..., first], out[..., second]) * turn
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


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
) -> torch.Tensor:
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
        logits.masked_fill_((distance < 0) | (distance >= (window or seq_len)), -torch.inf)
        if sinks is not None:
            logits = torch.cat(
                [logits, sinks.double()[:, None, None].expand(-1, end - start, 1)], 2
            )
        out[start:end] = torch.einsum("hqk,khd->qhd", logits.softmax(2)[..., : len(key)], v)
    return out
