"""The gated delta net and its plan on torch. They write and read the kernels' records."""

import itertools
from typing import NamedTuple

import torch

from vllm_plugin.ops.linear_attention import reference
from vllm_plugin.ops.linear_attention.layer import DeltaNetWeights
from vllm_plugin.ops.linear_attention.plan import TARGETS, DeltaNetPlan, DeltaNetWorkspace


class _Record(NamedTuple):
    """A request's row of a plan, without the blocks to write that follow. Block 0 is none."""

    start: int
    tokens: int
    state: int
    history: int
    skipped: int  # rows of the history, which belong to rejected drafts
    has_drafts: int


def _fill(table: torch.Tensor, rows: list[list[int]] | list[int]) -> None:
    if rows:
        table[: len(rows)].copy_(torch.tensor(rows, dtype=table.dtype, device="cpu"))


def plan_delta_net(
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    block_table: torch.Tensor,
    workspace: DeltaNetWorkspace,
    *,
    max_query_len: int,
    block_size: int | None = None,
    accepted: torch.Tensor | None = None,
    has_drafts: torch.Tensor | None = None,
) -> DeltaNetPlan:
    starts, table, drafts = query_start_loc.tolist(), block_table.tolist(), workspace.drafts
    block_size, chunk = block_size or 1 << 30, workspace.tile.chunk
    short: list[list[int]] = []
    prompts: list[list[int]] = []
    chunks: list[list[int]] = []
    for request, length in enumerate(seq_lens.tolist()):
        if (count := starts[request + 1] - starts[request]) <= 0:
            continue
        row, column = table[request], max(length - 1, 0) // block_size
        source, skipped, drafting = max(length - count - 1, 0) // block_size, 0, False
        if accepted is not None and has_drafts is not None:
            source, drafting = column, count <= 1 + drafts and bool(has_drafts[request])
            skipped = min(max(int(accepted[request]) - 1, 0), drafts) if length > count else 0
        state, history = (row[source + skipped], row[source]) if length > count else (0, 0)
        written = 0 if length <= 0 else 1 + drafts * drafting
        targets = row[column : column + written] + [0] * (1 + drafts - written)
        record = _Record(starts[request], count, state, history, skipped, int(drafting))
        if chunk and count > 1 + drafts:
            chunks += [[len(prompts), first] for first in range(0, count, chunk)]
            prompts.append([*record, *targets])
        else:
            short.append([*record, *targets])
    _fill(workspace.short, short)
    _fill(workspace.prompts, prompts)
    _fill(workspace.chunks, chunks)
    _fill(workspace.counts, [len(short), len(prompts), len(chunks), starts[-1]])
    return DeltaNetPlan(workspace, len(seq_lens), max_query_len)


def gated_delta_net(
    qkvz: torch.Tensor,
    ba: torch.Tensor,
    weights: DeltaNetWeights,
    history: torch.Tensor,
    states: torch.Tensor,
    plan: DeltaNetPlan,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    workspace, shape = plan.workspace, plan.workspace.shape
    size, kept = (len(qkvz), shape.heads * shape.value_size), shape.conv_width - 1
    out = qkvz.new_zeros(size) if out is None else out.zero_()
    short, prompts, _, _ = workspace.counts.tolist()
    for row in workspace.short[:short].tolist() + workspace.prompts[:prompts].tolist():
        record, targets = _Record(*row[: TARGETS.value]), row[TARGETS.value :]
        projections = [each[record.start : record.start + record.tokens] for each in (qkvz, ba)]
        earlier = history[record.history, record.skipped : record.skipped + kept].to(qkvz.dtype)
        earlier = earlier if record.history else torch.zeros_like(earlier)
        state = states[record.state] if record.state else torch.zeros_like(states[0])
        inputs = torch.cat([earlier, reference.split_projections(shape, *projections)[0]])

        # With drafts, the state after each token is kept, and a history that serves any of them.
        cuts = range(record.tokens + 1) if record.has_drafts else (0, record.tokens)
        for (first, end), target in zip(itertools.pairwise(cuts), targets, strict=False):
            run_qkvz, run_ba = (each[first:end] for each in projections)
            out[record.start + first : record.start + end], state = reference.gated_delta_net(
                shape, run_qkvz, run_ba, weights, inputs[first : first + kept], state
            )
            if target:
                states[target] = state
        if targets[0]:
            following = inputs[1 if record.has_drafts else record.tokens :]
            history[targets[0], : len(following)] = following
    return out
