"""The formulas of routing and experts in plain torch, unrounded."""

import torch
import torch.nn.functional as F

from vllm_plugin.ops.lora.adapters import Adapters
from vllm_plugin.ops.lora.reference import update
from vllm_plugin.ops.matmul.activation_quant import Activations
from vllm_plugin.ops.matmul.formats.base import QuantisedWeight
from vllm_plugin.ops.matmul.reference import epilogue, linear, values_of
from vllm_plugin.ops.precision import widen

_LARGEST = 1e38  # NaN ranks as its negative, which is still above an expert that is ruled out.


def _finite(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num(-_LARGEST).clamp(-_LARGEST, _LARGEST)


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
    logit_scale: float = 1.0,
    expert_scales: torch.Tensor | None = None,
    shared_logits: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    logits = _finite(widen(router_logits) * logit_scale)
    scores = logits.softmax(1) if scoring == "softmax" else logits.sigmoid()
    ranks = (logits if bias is None else _finite(scores + widen(bias))).unflatten(1, (groups, -1))
    group_scores = ranks.sort(2, descending=True).values[..., : 1 if bias is None else 2].sum(2)
    group_ranks = group_scores.argsort(dim=1, descending=True, stable=True).argsort(1)
    ranks = ranks.masked_fill(group_ranks[..., None] >= top_groups, -torch.inf).flatten(1)
    ids = ranks.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    weights = scores.gather(1, ids)
    weights = scale * weights / (weights.sum(1, keepdim=True) + 1e-20 if renormalize else 1)
    if expert_scales is not None:
        weights = weights * widen(expert_scales)[ids]
    if shared_logits is not None:
        weights = torch.cat([weights, widen(shared_logits).sigmoid()], 1)
        ids = F.pad(ids, (0, 1), value=router_logits.shape[1])
    return weights, ids.int().contiguous()


def _matrix(weights: torch.Tensor | QuantisedWeight, expert: int) -> torch.Tensor | QuantisedWeight:
    return weights.of_expert(expert) if isinstance(weights, QuantisedWeight) else weights[expert]


def _adapters_of(adapters: Adapters, expert: int, tokens: torch.Tensor) -> Adapters:
    a, b = ([part[:, expert % part.shape[1]] for part in parts] for parts in adapters[:2])
    return Adapters(a, b, adapters.slots[tokens])


def _gate_first(interleaved: torch.Tensor) -> torch.Tensor:
    return torch.cat([interleaved[:, 0::2], interleaved[:, 1::2]], 1)


def fused_experts(
    x: Activations,
    w13: torch.Tensor | QuantisedWeight,
    w2: torch.Tensor | QuantisedWeight,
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
    x, count = values_of(x), len(w2.codes if isinstance(w2, QuantisedWeight) else w2)
    out = torch.zeros_like(x) + (0 if add_to is None else widen(add_to))
    chosen_ids = set(topk_ids.flatten().tolist())
    for chosen, expert in enumerate(range(count) if expert_map is None else expert_map.tolist()):
        if chosen not in chosen_ids or not 0 <= expert < count:
            continue
        tokens, choice = (topk_ids == chosen).nonzero().unbind(1)
        up_bias, down_bias = (
            each if each is None else each[expert] for each in (w13_bias, w2_bias)
        )
        weight = widen(topk_weights[tokens, choice, None])
        inputs = weight * x[tokens] if weight_on_input else x[tokens]

        up = linear(inputs, _matrix(w13, expert), up_bias)
        up = _gate_first(up) if interleaved else up
        if adapters is not None:
            added = update(inputs, _adapters_of(adapters[0], expert, tokens))
            up += _gate_first(added) if interleaved and len(adapters[0].b) == 1 else added
        up = up.relu().square() if activation == "relu2_no_mul" else epilogue(up, None, activation)

        down = linear(up, _matrix(w2, expert), down_bias)
        if adapters is not None:
            down += update(up, _adapters_of(adapters[1], expert, tokens))
        out.index_add_(0, tokens, down if weight_on_input else weight * down)
    return out
