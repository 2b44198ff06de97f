"""What each op computes, in plain float64 torch. For checking kernels; nothing serves on these."""

import numpy as np
import torch
import torch.nn.functional as F


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor | None, eps: float, *, weight_offset: float = 0.0
) -> torch.Tensor:
    scale = None if weight is None else weight.double() + weight_offset
    return F.rms_norm(x.double(), x.shape[-1:], scale, eps)


def layer_norm(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float
) -> torch.Tensor:
    return F.layer_norm(x.double(), x.shape[-1:], weight.double(), bias.double(), eps)


def gelu(x: torch.Tensor, *, approximate: str = "none") -> torch.Tensor:
    return F.gelu(x.double(), approximate=approximate)


def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.double().chunk(2, dim=-1)
    return F.silu(gate) * up


def gelu_and_mul(x: torch.Tensor, *, approximate: str = "none") -> torch.Tensor:
    gate, up = x.double().chunk(2, dim=-1)
    return F.gelu(gate, approximate=approximate) * up


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    norm_weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
    activation: str | None = None,
    add_to: torch.Tensor | None = None,
) -> torch.Tensor:
    if norm_weight is not None:
        x = rms_norm(x, norm_weight, eps, weight_offset=norm_offset)
    out = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    if activation == "silu":
        out = silu_and_mul(out)
    elif activation == "swigluoai":
        gate, up = out.clamp(max=7).chunk(2, dim=-1)
        out = gate * torch.sigmoid(1.702 * gate) * (up.clamp(min=-7) + 1)
    elif activation is not None:
        out = gelu_and_mul(out, approximate="tanh" if activation == "gelu_tanh" else "none")
    return out if add_to is None else add_to + out


def route_experts(
    router_logits: torch.Tensor,
    top_k: int,
    *,
    renormalize: bool,
    scoring: str = "softmax",
    bias: torch.Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    logits = router_logits.double()
    scores = logits.softmax(1) if scoring == "softmax" else logits.sigmoid()
    ranks = (logits if bias is None else scores + bias).unflatten(1, (groups, -1))
    merit = ranks.sort(2, descending=True).values[..., : 1 if bias is None else 2].sum(2)
    places = merit.argsort(dim=1, descending=True, stable=True).argsort(1)
    ranks = ranks.masked_fill(places[..., None] >= top_groups, -torch.inf).flatten(1)
    ids = ranks.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    weights = scores.gather(1, ids)
    return scale * weights / (weights.sum(1, keepdim=True) if renormalize else 1), ids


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
    expert_map: torch.Tensor | None = None,
    add_to: torch.Tensor | None = None,
) -> torch.Tensor:
    out = torch.zeros_like(x, dtype=torch.float64) + (0 if add_to is None else add_to)
    for chosen in topk_ids[topk_ids >= 0].unique().tolist():
        if (expert := chosen if expert_map is None else int(expert_map[chosen])) >= 0:
            token, choice = (topk_ids == chosen).nonzero().unbind(1)
            up, down = (bias if bias is None else bias[expert] for bias in (w13_bias, w2_bias))
            inner = linear(x[token], w13[expert], up, activation=activation)
            result = linear(inner, w2[expert], down)
            out.index_add_(0, token, topk_weights[token, choice, None] * result)
    return out


def filtered_probabilities(
    logits: torch.Tensor, temperature: float, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0
) -> torch.Tensor:
    """The distribution that one row is sampled from, by sorting it."""
    ranked, order = (
        logits.double()
        .nan_to_num(-torch.inf, torch.inf, -torch.inf)
        .sort(descending=True, stable=True)
    )
    gaps = torch.where(ranked == ranked[0], 0, ranked - ranked[0])
    weights = torch.where(gaps == -torch.inf, 0, (gaps / temperature).exp())
    weights[weights < min(min_p, 1)] = 0
    if top_k > 0:
        weights[top_k:] = 0
    if top_p < 1:
        weights[1:] *= weights.cumsum(0)[:-1] < top_p * weights.sum()
    weights = weights[order.argsort()]
    return weights / weights.sum()


def gumbel_noise(seeds: torch.Tensor, positions: torch.Tensor, vocabulary: int) -> torch.Tensor:
    """[rows, vocabulary], from MurmurHash3 of each (seed, position, token)."""
    seed, position = (t.cpu().long().numpy()[:, None] for t in (seeds, positions))
    state = np.zeros(1, np.uint32)
    for part in seed, seed >> 32, position, np.arange(vocabulary):
        word = part.astype(np.uint32) * np.uint32(0xCC9E2D51)
        state = state ^ (word << 15 | word >> 17) * np.uint32(0x1B873593)
        state = (state << 13 | state >> 19) * np.uint32(5) + np.uint32(0xE6546B64)
    state ^= 16
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        state = (state ^ state >> shift) * np.uint32(factor)
    return torch.from_numpy(-np.log(-np.log1p(-(state + 0.5) / 2**32))).to(seeds.device)


def sample(
    logits: torch.Tensor,
    temperature: torch.Tensor,
    top_k: torch.Tensor,
    top_p: torch.Tensor,
    seeds: torch.Tensor,
    positions: torch.Tensor,
    *,
    min_p: torch.Tensor | None = None,
) -> torch.Tensor:
    scores = logits.double().nan_to_num(-torch.inf, torch.inf, -torch.inf)
    noise = gumbel_noise(seeds, positions, logits.shape[1])
    settings = temperature, top_k, top_p, torch.zeros_like(top_p) if min_p is None else min_p
    for row, setting in enumerate(zip(*(values.tolist() for values in settings), strict=True)):
        if setting[0] >= torch.finfo(torch.float32).tiny:
            scores[row] = filtered_probabilities(logits[row], *setting).log() + noise[row]
    return scores.argmax(1)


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
    causal: bool = True,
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
        if causal:
            logits.masked_fill_((distance < 0) | (distance >= (window or seq_len)), -torch.inf)
        if sinks is not None:
            logits = torch.cat(
                [logits, sinks.double()[:, None, None].expand(-1, end - start, 1)], 2
            )
        out[start:end] = torch.einsum("hqk,khd->qhd", logits.softmax(2)[..., : len(key)], v)
    return out
