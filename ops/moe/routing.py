"""From a router's logits to each token's experts and their weights."""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.activation.kernels import sigmoid
from vllm_plugin.ops.checks import check_tensor
from vllm_plugin.ops.pdl import follow_previous_kernel
from vllm_plugin.ops.runtime import replaceable, runtime_for
from vllm_plugin.ops.shapes import FLOAT_DTYPES, ceil_div, next_power_of_2

SCORINGS = ("softmax", "sigmoid")
# Every real expert ranks above _OUT, whatever its logit, so the choices are distinct and in range.
_LEAST, _OUT = tl.constexpr(-1e38), tl.constexpr(float("-inf"))


@triton.jit
def _first_best(values, index):
    best = tl.max(values, axis=-1, keep_dims=True)
    return tl.min(tl.where(values == best, index, 1 << 30), axis=-1, keep_dims=True)


@triton.jit
def _in_best_groups(ranks, TOP_GROUPS: tl.constexpr, BY_BEST_TWO: tl.constexpr):
    """[rows, groups] from [rows, groups, experts of a group]."""
    group, member = tl.arange(0, ranks.shape[1])[None, :], tl.arange(0, ranks.shape[2])
    merit = tl.max(ranks, axis=2)
    if BY_BEST_TWO:
        member = member[None, None, :]
        merit += tl.max(tl.where(member == _first_best(ranks, member), _OUT, ranks), axis=2)
    kept = tl.zeros(merit.shape, tl.int1)
    for _ in tl.static_range(TOP_GROUPS):
        kept |= group == _first_best(tl.where(kept, _OUT, merit), group)
    return kept


@triton.jit(do_not_specialize=["num_tokens"])
def _route_kernel(
    logits_ptr, bias_ptr, weights_ptr, ids_ptr, num_tokens, logits_stride, scale,
    TOP_K: tl.constexpr, SOFTMAX: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    ROWS: tl.constexpr, GROUP_COLUMNS: tl.constexpr, MEMBERS: tl.constexpr, PICKS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column, pick = tl.arange(0, GROUP_COLUMNS * MEMBERS)[None, :], tl.arange(0, PICKS)[None, :]
    real = (column // MEMBERS < GROUPS) & (column % MEMBERS < GROUP_SIZE)
    expert = column if GROUP_SIZE == MEMBERS else column // MEMBERS * GROUP_SIZE + column % MEMBERS
    follow_previous_kernel(DEPENDENT)

    mask = real & (token < num_tokens)
    logits = tl.load(logits_ptr + token * logits_stride + expert, mask, other=0.0).to(tl.float32)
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
        by_group = tl.reshape(ranks, [ROWS, GROUP_COLUMNS, MEMBERS])
        kept = _in_best_groups(by_group, TOP_GROUPS, bias_ptr is not None and GROUP_SIZE > 1)
        ranks = tl.reshape(tl.where(kept[:, :, None], by_group, _OUT), ranks.shape)

    ids, weights = tl.zeros([ROWS, PICKS], tl.int32), tl.zeros([ROWS, PICKS], tl.float32)
    for turn in tl.static_range(TOP_K):
        best = _first_best(ranks, expert)
        is_best = real & (expert == best)
        weight = tl.sum(tl.where(is_best, scores, 0.0), axis=1, keep_dims=True)
        ids, weights = tl.where(pick == turn, best, ids), tl.where(pick == turn, weight, weights)
        ranks = tl.where(is_best, _OUT, ranks)
    if RENORMALIZE:
        weights /= tl.sum(weights, axis=1, keep_dims=True) + 1e-20
    stored = (token < num_tokens) & (pick < TOP_K)
    tl.store(weights_ptr + token * TOP_K + pick, weights * scale, stored)
    tl.store(ids_ptr + token * TOP_K + pick, ids, stored)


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
) -> tuple[torch.Tensor, torch.Tensor]:
    """fp32 weights and int32 ids, both [tokens, top_k], best first; a tie goes to the lower id.

    A weight is the expert's "softmax" or "sigmoid" score, times `scale`. `bias` is added to the
    scores for the choice alone. With `groups`, only experts of the `top_groups` best can be chosen:
    best by their highest score, or with a bias by the sum of their highest two.
    """
    device = router_logits.device
    check_tensor("router_logits", router_logits, (None, None), FLOAT_DTYPES, device)
    runtime = runtime_for("router_logits", router_logits)
    tokens, experts = router_logits.shape
    if scoring not in SCORINGS:
        raise ValueError(f"scoring must be one of {SCORINGS}, not {scoring!r}")
    if bias is not None:
        check_tensor("bias", bias, (experts,), FLOAT_DTYPES, device)
    if not 0 < top_groups <= groups or experts % groups:
        raise ValueError(f"groups must divide {experts} and reach top_groups, not be {groups}")
    size = experts // groups
    if not 0 < top_k <= top_groups * size:
        raise ValueError(f"top_k must be from 1 to {top_groups * size}, not {top_k}")

    weights = router_logits.new_empty((tokens, top_k), dtype=torch.float32)
    ids = router_logits.new_empty((tokens, top_k), dtype=torch.int32)
    if tokens:
        group_columns, members = next_power_of_2(groups), next_power_of_2(size)
        rows, warps = runtime.tiles.routing(group_columns * members, tokens, runtime.limits)
        _route_kernel[(ceil_div(tokens, rows),)](
            router_logits, bias, weights, ids, tokens, router_logits.stride(0), float(scale),
            TOP_K=top_k, SOFTMAX=scoring == "softmax", RENORMALIZE=bool(renormalize),
            GROUPS=groups, TOP_GROUPS=top_groups, GROUP_SIZE=size,
            ROWS=rows, GROUP_COLUMNS=group_columns, MEMBERS=members, PICKS=next_power_of_2(top_k),
            num_warps=warps, **runtime.launch_options,
        )  # fmt: skip
    return weights, ids
