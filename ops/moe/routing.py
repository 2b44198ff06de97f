"""Routing: from a router's logits to each token's top-k ids and weights."""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.activation.kernels import sigmoid
from vllm_plugin.ops.checks import check_tensor
from vllm_plugin.ops.pdl import pdl_wait_and_trigger
from vllm_plugin.ops.runtime import replaceable, runtime_for
from vllm_plugin.ops.shapes import FLOAT_DTYPES, ceil_div, next_power_of_2

SCORINGS = ("softmax", "sigmoid")
# Every real expert ranks above _OUT, whatever its logit, so the choices are distinct and in range.
_LEAST, _OUT = tl.constexpr(-1e38), tl.constexpr(float("-inf"))


@triton.jit
def _argmax(values, index):
    """Return the lowest index of the maximum along the last axis."""
    best = tl.max(values, axis=-1, keep_dims=True)
    return tl.min(tl.where(values == best, index, 1 << 30), axis=-1, keep_dims=True)


@triton.jit
def _in_best_groups(ranks, TOP_GROUPS: tl.constexpr, BY_BEST_TWO: tl.constexpr):
    """Mark the best groups: [tokens, groups] from [tokens, groups, experts of a group]."""
    group, member = tl.arange(0, ranks.shape[1])[None, :], tl.arange(0, ranks.shape[2])
    group_score = tl.max(ranks, axis=2)
    if BY_BEST_TWO:
        member = member[None, None, :]
        group_score += tl.max(tl.where(member == _argmax(ranks, member), _OUT, ranks), axis=2)
    kept = tl.zeros(group_score.shape, tl.int1)
    for _ in tl.static_range(TOP_GROUPS):
        kept |= group == _argmax(tl.where(kept, _OUT, group_score), group)
    return kept


@triton.jit(do_not_specialize=["num_tokens"])
def _route_kernel(
    logits_ptr, bias_ptr, expert_scales_ptr, shared_ptr, weights_ptr, ids_ptr, num_tokens,
    logits_stride, shared_stride, scale, logit_scale,
    TOP_K: tl.constexpr, SOFTMAX: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_GROUPS: tl.constexpr, BLOCK_MEMBERS: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column, offs_top_k = (
        tl.arange(0, BLOCK_GROUPS * BLOCK_MEMBERS)[None, :],
        tl.arange(0, BLOCK_TOP_K)[None, :],
    )
    real = (column // BLOCK_MEMBERS < GROUPS) & (column % BLOCK_MEMBERS < GROUP_SIZE)
    expert = (
        column
        if GROUP_SIZE == BLOCK_MEMBERS
        else column // BLOCK_MEMBERS * GROUP_SIZE + column % BLOCK_MEMBERS
    )
    pdl_wait_and_trigger(USE_PDL)

    mask = real & (token < num_tokens)
    logits = tl.load(logits_ptr + token * logits_stride + expert, mask, other=0.0).to(tl.float32)
    if shared_ptr is not None:
        shared = tl.load(shared_ptr + token * shared_stride, token < num_tokens).to(tl.float32)
    if logit_scale is not None:
        logits *= logit_scale
    logits = tl.where(real & (logits > _LEAST), tl.minimum(logits, -_LEAST), _LEAST)  # NaN too
    if SOFTMAX:
        scores = tl.where(real, tl.exp(logits - tl.max(logits, axis=1, keep_dims=True)), 0.0)
        scores /= tl.sum(scores, axis=1, keep_dims=True)
    else:
        scores = sigmoid(logits)
    ranks = logits
    if bias_ptr is not None:
        ranks = scores + tl.load(bias_ptr + expert, real, other=0.0).to(tl.float32)
        ranks = tl.where(ranks > _LEAST, ranks, _LEAST)
    ranks = tl.where(real, ranks, _OUT)
    if TOP_GROUPS < GROUPS:
        by_group = tl.reshape(ranks, [BLOCK_M, BLOCK_GROUPS, BLOCK_MEMBERS])
        kept = _in_best_groups(by_group, TOP_GROUPS, bias_ptr is not None and GROUP_SIZE > 1)
        ranks = tl.reshape(tl.where(kept[:, :, None], by_group, _OUT), ranks.shape)

    ids, weights = (
        tl.zeros([BLOCK_M, BLOCK_TOP_K], tl.int32),
        tl.zeros([BLOCK_M, BLOCK_TOP_K], tl.float32),
    )
    for choice in tl.static_range(TOP_K):
        best = _argmax(ranks, expert)
        is_best = real & (expert == best)
        weight = tl.sum(tl.where(is_best, scores, 0.0), axis=1, keep_dims=True)
        ids, weights = (
            tl.where(offs_top_k == choice, best, ids),
            tl.where(offs_top_k == choice, weight, weights),
        )
        ranks = tl.where(is_best, _OUT, ranks)
    if RENORMALIZE:
        weights /= tl.sum(weights, axis=1, keep_dims=True) + 1e-20
    stored = (token < num_tokens) & (offs_top_k < TOP_K)
    if expert_scales_ptr is not None:
        weights *= tl.load(expert_scales_ptr + ids, stored).to(tl.float32)
    COLUMNS: tl.constexpr = TOP_K if shared_ptr is None else TOP_K + 1
    tl.store(weights_ptr + token * COLUMNS + offs_top_k, weights * scale, stored)
    tl.store(ids_ptr + token * COLUMNS + offs_top_k, ids, stored)
    if shared_ptr is not None:
        tl.store(weights_ptr + token * COLUMNS + TOP_K, sigmoid(shared), token < num_tokens)
        tl.store(ids_ptr + token * COLUMNS + TOP_K, GROUPS * GROUP_SIZE, token < num_tokens)


@replaceable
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
    """Choose each token's top-k experts, best first; a tie goes to the lower id.

    It returns fp32 weights and int32 ids, both [tokens, top_k].

    A weight is the expert's "softmax" or "sigmoid" score, times `scale`. `bias` is added to the
    scores for the choice alone. With `groups`, only experts of the `top_groups` best can be chosen:
    best by their highest score, or with a bias by the sum of their highest two.

    Gemma 4's logits are first multiplied by `logit_scale`, and its weights last by `expert_scales`.
    With `shared_logits` of [tokens, 1], each token has a further choice: the id after the last
    expert's, with the sigmoid of that logit as its weight.
    """
    device = router_logits.device
    check_tensor("router_logits", router_logits, (None, None), FLOAT_DTYPES, device)
    runtime = runtime_for("router_logits", router_logits)
    tokens, experts = router_logits.shape
    if scoring not in SCORINGS:
        raise ValueError(f"scoring must be one of {SCORINGS}, not {scoring!r}")
    for name, tensor in ("bias", bias), ("expert_scales", expert_scales):
        if tensor is not None:
            check_tensor(name, tensor, (experts,), FLOAT_DTYPES, device)
    if not 0 < top_groups <= groups or experts % groups:
        raise ValueError(f"groups must divide {experts} and reach top_groups, not be {groups}")
    if shared_logits is not None:
        check_tensor("shared_logits", shared_logits, (tokens, 1), FLOAT_DTYPES, device)
    size = experts // groups
    if not 0 < top_k <= top_groups * size:
        raise ValueError(f"top_k must be from 1 to {top_groups * size}, not {top_k}")

    weights = router_logits.new_empty(
        (tokens, top_k + (shared_logits is not None)), dtype=torch.float32
    )
    ids = weights.new_empty(weights.shape, dtype=torch.int32)
    if tokens:
        block_groups, members = next_power_of_2(groups), next_power_of_2(size)
        block_m, warps = runtime.tiles.routing(block_groups * members, tokens, runtime.limits)
        _route_kernel[(ceil_div(tokens, block_m),)](
            router_logits, bias, expert_scales, shared_logits, weights, ids, tokens,
            router_logits.stride(0), None if shared_logits is None else shared_logits.stride(0),
            float(scale), None if logit_scale == 1 else float(logit_scale),
            TOP_K=top_k, SOFTMAX=scoring == "softmax", RENORMALIZE=bool(renormalize),
            GROUPS=groups, TOP_GROUPS=top_groups, GROUP_SIZE=size,
            BLOCK_M=block_m, BLOCK_GROUPS=block_groups, BLOCK_MEMBERS=members,
            BLOCK_TOP_K=next_power_of_2(top_k), num_warps=warps, **runtime.launch_options,
        )  # fmt: skip
    return weights, ids
