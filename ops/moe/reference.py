"""Routing and experts in plain float64 torch, for checking the kernels."""

import torch

from vllm_plugin.ops.matmul.reference import linear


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
    group_scores = ranks.sort(2, descending=True).values[..., : 1 if bias is None else 2].sum(2)
    group_ranks = group_scores.argsort(dim=1, descending=True, stable=True).argsort(1)
    ranks = ranks.masked_fill(group_ranks[..., None] >= top_groups, -torch.inf).flatten(1)
    ids = ranks.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    weights = scores.gather(1, ids)
    return scale * weights / (weights.sum(1, keepdim=True) if renormalize else 1), ids


def _gate_up(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str,
    interleaved: bool,
) -> torch.Tensor:
    if activation == "relu2_no_mul":
        return linear(x, weight, bias).relu().square()
    if interleaved:
        weight = torch.cat([weight[0::2], weight[1::2]])
        bias = bias if bias is None else torch.cat([bias[0::2], bias[1::2]])
    return linear(x, weight, bias, activation=activation)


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
) -> torch.Tensor:
    out = torch.zeros_like(x, dtype=torch.float64) + (0 if add_to is None else add_to)
    for chosen in topk_ids[topk_ids >= 0].unique().tolist():
        if (expert := chosen if expert_map is None else int(expert_map[chosen])) >= 0:
            token, choice = (topk_ids == chosen).nonzero().unbind(1)
            up, down = (bias if bias is None else bias[expert] for bias in (w13_bias, w2_bias))
            weight = topk_weights[token, choice, None].double()
            before, after = (weight, 1) if weight_on_input else (1, weight)
            intermediate = _gate_up(before * x[token], w13[expert], up, activation, interleaved)
            out.index_add_(0, token, after * linear(intermediate, w2[expert], down))
    return out
