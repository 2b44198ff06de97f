"""Checks of paged attention and its plan. Only attention can show whether a plan is right."""

from functools import partial
from typing import Any

import torch

from vllm_plugin import ops
from vllm_plugin.conformance.bench import Bench
from vllm_plugin.conformance.check import Check
from vllm_plugin.ops.attention.samples import (
    PagedBatch,
    assert_attention_close,
    make_paged_batch,
    share_blocks,
)
from vllm_plugin.ops.shapes import FP8

# (query length, sequence length): decode, split decode, drafts, a prompt, a chunk, and padding.
_REQUESTS = [(1, 17), (1, 2500), (4, 300), (150, 150), (40, 1300), (0, 0)]
SHORT_REQUESTS = [(1, 17), (4, 300), (40, 70)]


def make_batch(bench: Bench, requests: list[tuple[int, int]], **layer: Any) -> PagedBatch:
    return make_paged_batch(requests, device="cpu", dtype=bench.dtype, **layer)


def _compare(bench: Bench, batch: PagedBatch, *tensors: Any, **options: Any) -> None:
    options = {"scale": batch.scale, "close": assert_attention_close, **batch.bounds, **options}
    bench.compare(ops.paged_attention, *(tensors or batch.tensors), **options)


def _layer(bench: Bench, **layer: Any) -> None:
    _compare(bench, make_batch(bench, _REQUESTS, padding_tokens=3, **layer))


def _features(bench: Bench) -> None:
    batch = make_batch(bench, _REQUESTS, padding_tokens=3)
    slopes, out = 2.0 ** -torch.arange(4, 8), torch.full_like(batch.q, torch.nan)
    _compare(
        bench, batch, window=200, softcap=2.0, sinks=bench.randn(4), alibi_slopes=slopes, out=out
    )


def _assert_sums_close(actual: torch.Tensor, expected: torch.Tensor) -> None:
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-4)


def _merging(bench: Bench) -> None:
    """As MLA attends to a chunk of context. Some rows have seen no key before."""
    batch = make_batch(bench, SHORT_REQUESTS, kv_heads=4, head_size=192, value_size=128)
    q, k, *others = batch.tensors
    out, log_sums = bench.randn(len(q), 4, 128, std=0.25), 4 + torch.randn(len(q), 4)
    out[::5], log_sums[::5] = torch.nan, -torch.inf
    _compare(
        bench, batch, q[..., :128], k[..., :128], *others, q_rest=q[..., 128:], k_rest=k[..., 128:],
        causal=False, out=out, log_sums=log_sums,
        close={"result": assert_attention_close, "out": assert_attention_close,
               "log_sums": _assert_sums_close},
    )  # fmt: skip


def _latents(bench: Bench) -> None:
    batch = make_batch(bench, _REQUESTS[:3], heads=16, kv_heads=1, head_size=576, value_size=16)
    q, cache, _, *lengths = batch.tensors
    for keys, scales in (cache, {}), ((cache * 4).to(FP8), {"k_scale": 0.25}):
        rest = {"q_rest": q[..., 512:], "k_rest": keys[..., 512:], **scales}
        _compare(bench, batch, q[..., :512], keys[..., :512], None, *lengths, scale=0.05, **rest)


def _fp8_cache(bench: Bench) -> None:
    batch = make_batch(bench, _REQUESTS[:4], head_size=128)
    batch.k_cache, batch.v_cache = (batch.k_cache * 2).to(FP8), (batch.v_cache * 8).to(FP8)
    _compare(bench, batch, k_scale=0.5, v_scale=0.125)
    _compare(bench, batch, k_scale=torch.tensor([0.5]), v_scale=torch.tensor([0.125]))


def _plan(batch: PagedBatch, shape: ops.AttentionShape, **options: Any) -> ops.AttentionPlan:
    """Plan in a workspace with room to spare, as the engine does."""
    workspace = ops.AttentionWorkspace(
        shape, batch.q.device, max_tokens=len(batch.q) + 5, max_requests=8,
        block_size=batch.k_cache.shape[1],
    )  # fmt: skip
    plan = ops.plan_attention(
        batch.query_start_loc, batch.seq_lens, shape, num_tokens=len(batch.q), **batch.bounds,
        workspace=workspace, **options,
    )  # fmt: skip
    if plan.workspace is not workspace:
        raise AssertionError("the plan must be in the workspace that was given, where graphs look")
    return plan


def _plan_alone(bench: Bench) -> None:
    """Run the plan without attention, so that a fatal error is put down to the right one."""
    batch = make_batch(bench, SHORT_REQUESTS)
    shape = batch.shape()

    def plan(batch: PagedBatch) -> None:
        _plan(batch, shape)

    bench.compare(plan, batch)


def _planned(
    bench: Bench, shares: bool = False, window: int | None = None, causal: bool = True
) -> None:
    requests = [(1, 300), (1, 70), (1, 270), (9, 280), (1, 257)] if shares else _REQUESTS
    batch = make_batch(bench, requests, padding_tokens=0 if shares else 3)
    if shares:
        share_blocks(batch, [0, 2, 3, 4], 256)
    shape = batch.shape(window)

    def attend(batch: PagedBatch, out: torch.Tensor) -> None:
        plan = _plan(batch, shape, causal=causal, block_table=batch.block_table if shares else None)
        options = {"scale": batch.scale, "window": window, "causal": causal, **batch.bounds}
        ops.paged_attention(*batch.tensors, **options, plan=plan, out=out)

    bench.compare(attend, batch, torch.full_like(batch.q, torch.nan), close=assert_attention_close)


_LAYERS: dict[str, dict[str, Any]] = {
    "heads of 128": {"heads": 8, "head_size": 128},
    "5/1 heads of 80, blocks of 48": {"heads": 5, "kv_heads": 1, "head_size": 80, "block_size": 48},
    "heads of 192/128, blocks of 64": {"head_size": 192, "value_size": 128, "block_size": 64},
    "heads of 512": {"kv_heads": 1, "head_size": 512},
}
_of_the_plan = partial(Check, "plan_attention", through="paged_attention")
CHECKS = [
    Check("plan_attention", _plan_alone),
    Check("paged_attention", _features, "window, soft-cap, sinks, ALiBi"),
    Check("paged_attention", _merging, "not causal, merged by log-sum-exp"),
    Check("paged_attention", _fp8_cache, "FP8 cache"),
    Check("paged_attention", _latents, "latents of 512 + 64"),
    *(Check("paged_attention", partial(_layer, **layer), name) for name, layer in _LAYERS.items()),
    Check("paged_attention", partial(_planned, shares=True), "shared prefixes"),
    _of_the_plan(partial(_planned, causal=False), "not causal"),
    _of_the_plan(partial(_planned, window=200), "a window"),
    _of_the_plan(partial(_planned, shares=True), "shared prefixes"),
]
