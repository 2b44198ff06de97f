"""Checks of the gated delta net and its plan. Only the layer can show whether a plan is right."""

import itertools
from functools import partial
from typing import Any, NamedTuple

import torch

from vllm_plugin import ops
from vllm_plugin.conformance.bench import Bench
from vllm_plugin.conformance.check import Check
from vllm_plugin.ops.linear_attention.samples import (
    assert_heads_close,
    by_head,
    make_projections,
    make_weights,
)

_SMALL, _BLOCK_SIZE = ops.DeltaNetShape(2, 2, 32, 24, 4, interleaved=True), 48
# (query length, sequence length): decode, into a new block, prompts, a later chunk, and padding.
_REQUESTS = [(1, 17), (1, 49), (2, 30), (150, 150), (40, 130), (0, 0)]
# With two drafts: a request that has both, one that has one, a short chunk, and a prompt.
_DRAFTING = [(3, 20), (2, 60), (3, 9), (20, 20)]
_ACCEPTED, _HAS_DRAFTS = [2, 3, 1, 1], [True, True, False, False]


class _Batch(NamedTuple):
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    options: dict[str, Any]


def _make_batch(drafts: int) -> _Batch:
    """Every column of the table has a block of its own."""
    counts, lengths = zip(*(_DRAFTING if drafts else _REQUESTS), strict=True)
    ints = partial(torch.tensor, dtype=torch.int32)
    table = 1 + torch.randperm(4 * len(counts), dtype=torch.int32).view(-1, 4)
    options: dict[str, Any] = {"max_query_len": max(counts), "block_size": _BLOCK_SIZE}
    if drafts:
        options |= {"accepted": ints(_ACCEPTED), "has_drafts": torch.tensor(_HAS_DRAFTS)}
    return _Batch(ints([0, *itertools.accumulate(counts)]), ints(lengths), table, options)


def _plan(bench: Bench, shape: ops.DeltaNetShape, drafts: int, batch: _Batch) -> ops.DeltaNetPlan:
    workspace = ops.DeltaNetWorkspace(
        shape, bench.dtype, batch.seq_lens.device, max_tokens=256, max_requests=8, drafts=drafts
    )
    plan = ops.plan_delta_net(*batch[:3], workspace, **batch.options)
    if plan.workspace is not workspace:
        raise AssertionError("the plan must be in the workspace that was given, where graphs look")
    return plan


def _plan_alone(bench: Bench) -> None:
    """Run the plan without the layer, so that a fatal error is put down to the right one."""

    def plan(batch: _Batch) -> None:
        _plan(bench, _SMALL, 0, batch)

    bench.compare(plan, _make_batch(drafts=0))


def _step(bench: Bench, shape: ops.DeltaNetShape = _SMALL, drafts: int = 0, **layer: Any) -> None:
    """Check one step, with three tokens of padding. The null block holds NaN."""
    batch = _make_batch(drafts)
    starts, blocks = batch.query_start_loc.tolist(), 1 + batch.block_table.numel()
    history = bench.randn(blocks, shape.conv_width - 1 + drafts, shape.channels)
    states = torch.randn(blocks, shape.heads, shape.value_size, shape.key_size) / 5
    history[0], states[0] = torch.nan, torch.nan
    weights = make_weights(shape, bench.dtype, "cpu")._replace(**layer)
    projections = make_projections(shape, starts[-1] + 3, bench.dtype, "cpu")
    # The engine gives `out` only to some layers.
    out = bench.randn(starts[-1] + 3, shape.heads * shape.value_size) if layer else None

    def run(
        batch: _Batch, inputs: Any, history: torch.Tensor, states: torch.Tensor, out: Any
    ) -> torch.Tensor:
        plan = _plan(bench, shape, drafts, batch)
        qkvz, ba, weights = inputs
        return ops.gated_delta_net(qkvz, ba, weights, history, states, plan, out=out)

    def outputs_close(actual: torch.Tensor, expected: torch.Tensor) -> None:
        for start, end in itertools.pairwise(sorted(set(starts))):
            pair = (by_head(shape, each[start:end]) for each in (actual, expected))
            assert_heads_close(next(pair), next(pair), bench.dtype)
        if actual[starts[-1] :].any():
            raise AssertionError("padding is not zero")

    def states_close(actual: torch.Tensor, expected: torch.Tensor) -> None:
        assert_heads_close(actual[1:].flatten(0, 1), expected[1:].flatten(0, 1), bench.dtype)

    close = {"result": outputs_close, "out": outputs_close, "states": states_close}
    bench.compare(run, batch, (*projections, weights), history, states, out, close=close)


_other_weights = partial(_step, eps=1e-2, gate="sigmoid", beta_scale=2.0)
_of_the_plan = partial(Check, "plan_delta_net", through="gated_delta_net")
CHECKS = [
    Check("plan_delta_net", _plan_alone),
    Check("gated_delta_net", _other_weights, "interleaved, a sigmoid gate"),
    Check("gated_delta_net", partial(_step, shape=ops.DeltaNetShape(1, 2, 128, 128, 4))),
    Check("gated_delta_net", partial(_other_weights, drafts=2), "drafts"),
    _of_the_plan(_step, "states that move to new blocks"),
    _of_the_plan(partial(_step, drafts=2), "drafts"),
]
