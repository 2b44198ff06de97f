"""A step's division of attention work, made once and shared by every layer of one shape.

A batch runs in up to two passes of the same kernel: a small tile for requests that bring a few
tokens, a large one for the rest. The host fixes each pass's grid from upper bounds; which items
fill it is decided on the device.
"""

from dataclasses import dataclass

import torch

from vllm_plugin.ops.checks import check_tensor
from vllm_plugin.ops.dependent_launch import spacer_kernel
from vllm_plugin.ops.paged.divide import divide_work_kernel
from vllm_plugin.ops.paged.records import RECORD_WIDTH
from vllm_plugin.ops.runtime import Runtime, runtime_for
from vllm_plugin.ops.shapes import AttentionShape, ceil_div
from vllm_plugin.ops.tiles import MAX_DECODE_ROWS, AttentionTile

_ANY_LENGTH = 2**31 - 1


class PassBuffers:
    """The tables and the scratch of one pass."""

    def __init__(
        self,
        shape: AttentionShape,
        tile: AttentionTile,
        runtime: Runtime,
        max_tiles: int,
        device: torch.device,
    ) -> None:
        self.tile = tile
        self.merge_tile = runtime.tiles.merge(shape, tile, runtime.limits)
        self.lanes = max(1, runtime.limits.multiprocessors * tile.programs // shape.kv_heads)

        def table(records: int) -> torch.Tensor:
            return torch.empty((records + 1, RECORD_WIDTH), dtype=torch.int32, device=device)

        self.items = table(max_tiles + self.lanes)
        self.merges = table(self.lanes)
        rows = (self.lanes, shape.kv_heads, tile.rows)
        self.partials = torch.empty((*rows, shape.value_size), dtype=torch.float32, device=device)
        self.log_sums = torch.empty(rows, dtype=torch.float32, device=device)


class AttentionWorkspace:
    """Memory that successive plans reuse, so that a captured graph finds each new plan.

    `decode_query_len` is the most tokens that a decoding request brings: 1 plus its drafts.
    """

    def __init__(
        self,
        shape: AttentionShape,
        device: torch.device | str,
        *,
        max_tokens: int,
        max_requests: int,
        decode_query_len: int = 1,
    ) -> None:
        probe = torch.empty(0, device=device)
        runtime = runtime_for("device", probe)
        self.shape, self.device = shape, probe.device
        self.max_tokens, self.max_requests = max_tokens, max_requests

        def buffers(tile: AttentionTile) -> PassBuffers:
            tiles = _most_tiles(shape, tile, max_tokens, max_requests + 1, _ANY_LENGTH)
            return PassBuffers(shape, tile, runtime, tiles, self.device)

        self.decode = buffers(runtime.tiles.decode(shape, decode_query_len, runtime.limits))
        self.prefill = buffers(runtime.tiles.prefill(shape, runtime.limits))
        self.decode_query_len = max(decode_query_len, self.decode.tile.rows // shape.group)


@dataclass(frozen=True)
class Pass:
    buffers: PassBuffers
    max_items: int
    max_merges: int
    max_rows: int  # the most rows of a split tile that are in use


@dataclass(frozen=True)
class AttentionPlan:
    """Opaque. Valid until its workspace makes the next plan."""

    shape: AttentionShape
    device: torch.device
    num_tokens: int
    num_requests: int
    causal: bool
    passes: tuple[Pass, ...]


def _most_tiles(
    shape: AttentionShape, tile: AttentionTile, tokens: int, requests: int, query_len: int
) -> int:
    """An upper bound for `requests` of at most `query_len` tokens each and `tokens` in all."""
    return min(
        tokens * shape.group // tile.rows + requests,
        tokens * ceil_div(shape.group, tile.rows),
        requests * ceil_div(query_len * shape.group, tile.rows),
    )


def check_lengths(
    query_start_loc: torch.Tensor, seq_lens: torch.Tensor, device: torch.device
) -> None:
    check_tensor("seq_lens", seq_lens, (None,), (torch.int32,), device)
    starts = (seq_lens.shape[0] + 1,)
    check_tensor("query_start_loc", query_start_loc, starts, (torch.int32,), device)


def plan_attention(
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    shape: AttentionShape,
    *,
    num_tokens: int,
    max_query_len: int,
    max_seq_len: int,
    causal: bool = True,
    workspace: AttentionWorkspace | None = None,
) -> AttentionPlan:
    """Divide a batch's work without waiting for the device.

    `num_tokens` is q's first dimension; the two maxima are upper bounds. A graph that captured a
    plan follows every later plan made in the same workspace with the same `num_tokens`, number of
    requests and `max_query_len`, and no larger a `max_seq_len`.
    """
    runtime = runtime_for("seq_lens", seq_lens)
    device = seq_lens.device if workspace is None else workspace.device
    check_lengths(query_start_loc, seq_lens, device)
    requests = seq_lens.shape[0]
    if shape.window is not None and not causal:
        raise ValueError("window needs causal attention")
    if workspace is None:
        drafts_fit = 0 < max_query_len * shape.group <= MAX_DECODE_ROWS
        workspace = AttentionWorkspace(
            shape,
            device,
            max_tokens=num_tokens,
            max_requests=requests,
            decode_query_len=max_query_len if drafts_fit else 1,
        )
    elif workspace.shape != shape:
        raise ValueError(f"workspace was made for {workspace.shape}, not {shape}")
    elif num_tokens > workspace.max_tokens or requests > workspace.max_requests:
        raise ValueError(
            f"workspace holds {workspace.max_tokens} tokens and {workspace.max_requests} "
            f"requests, not {num_tokens} and {requests}"
        )

    # The passes' ranges of query lengths always cover every length, so a bound that is too small
    # costs time and never an answer.
    short = workspace.decode_query_len
    if not num_tokens:
        ranges = []
    elif max_query_len <= short:
        ranges = [(workspace.decode, 1, _ANY_LENGTH)]
    elif requests * max_query_len == num_tokens:
        ranges = [(workspace.prefill, 1, _ANY_LENGTH)]
    else:
        ranges = [(workspace.prefill, short + 1, _ANY_LENGTH), (workspace.decode, 1, short)]

    passes = []
    longest_span = min(max_seq_len, (shape.window or max_seq_len) + max_query_len)
    for buffers, least, most in ranges:
        tile = buffers.tile
        tiles = _most_tiles(shape, tile, num_tokens, min(requests + 1, num_tokens // least), most)
        rows = min(tile.rows, min(most, num_tokens) * shape.group)
        lanes = buffers.lanes if longest_span >= 2 * tile.min_split else 1
        divide_work_kernel[(requests + 1,)](
            query_start_loc, seq_lens, buffers.items, buffers.merges,
            requests, num_tokens, least, most, lanes, int(causal),
            shape.group, shape.window, tile.rows, max(tile.keys, tile.hopper_keys), tile.min_split,
        )  # fmt: skip
        passes.append(Pass(buffers, max(1, tiles + lanes - 1), min(tiles, lanes // 2), rows))
    if runtime.limits.dependent_launch:
        spacer_kernel[(1,)]()  # The attention kernel reads the plan before it waits.
    return AttentionPlan(shape, device, num_tokens, requests, causal, tuple(passes))
