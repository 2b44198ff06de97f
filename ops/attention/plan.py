"""The attention plan: a step's work tiles, scheduled once for every layer of one shape.

A batch runs in up to two passes of the same kernel: a decode pass with a small tile for requests
that bring a few tokens, and a prefill pass with a large one for the rest. The host fixes each
pass's grid from upper bounds, and the device decides which work tiles fill it. Cascade attention
adds a pass, and so does a long prefill over an FP8 cache.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from vllm_plugin.ops.attention.buffers import PassBuffers
from vllm_plugin.ops.attention.cascade import CascadePlanner
from vllm_plugin.ops.attention.plan_kernel import divide_work_kernel
from vllm_plugin.ops.attention.tiles import MAX_DECODE_ROWS, AttentionTile
from vllm_plugin.ops.attention.upcast import MIN_UPCAST_QUERY_LEN, CacheUpcaster
from vllm_plugin.ops.checks import check_tensor
from vllm_plugin.ops.pdl import spacer_kernel
from vllm_plugin.ops.runtime import replaceable, runtime_for
from vllm_plugin.ops.shapes import AttentionShape, ceil_div

_ANY_LENGTH = 2**31 - 1
# An SM's time for one 16-bit key of a decode, relative to a prefill tile's. Tuned on an H200.
_DECODE_COST = 0.5


class AttentionWorkspace:
    """Memory that successive plans reuse, so that a captured CUDA graph finds each new plan.

    `decode_query_len` is the most tokens that a decoding request brings: 1 plus its draft tokens.
    With `block_size`, batches of up to `sharing_requests` can use cascade attention, which reads
    shared prefixes once. Without `decodes`, even the shortest request takes the prefill pass.
    """

    def __init__(
        self,
        shape: AttentionShape,
        device: torch.device | str,
        *,
        max_tokens: int,
        max_requests: int,
        decode_query_len: int = 1,
        block_size: int | None = None,
        sharing_requests: int | None = None,
        decodes: bool = True,
    ) -> None:
        probe = torch.empty(0, device=device)
        runtime = runtime_for("device", probe)
        self.shape, self.device = shape, probe.device
        self.max_tokens, self.max_requests = max_tokens, max_requests
        self.plans_made, self.decodes = 0, decodes

        def max_tiles(tile: AttentionTile) -> int:
            return _max_query_tiles(shape, tile, max_tokens, max_requests + 1, _ANY_LENGTH)

        def buffers(tile: AttentionTile) -> PassBuffers:
            return PassBuffers(shape, tile, runtime, max_tiles(tile), self.device)

        self.decode = buffers(runtime.tiles.decode(shape, decode_query_len, runtime.limits))
        self.prefill = buffers(runtime.tiles.prefill(shape, runtime.limits))
        self.decode_query_len = max(decode_query_len, self.decode.tile.rows // shape.group)
        self.cascade, self.upcaster = None, None
        if CacheUpcaster.supports(shape, self.prefill, runtime):
            self.upcaster = CacheUpcaster(shape, self.prefill)
        prefix, decode = runtime.tiles.shared(shape, runtime.limits), self.decode.tile
        plain = shape.window is None and not shape.latent and decode_query_len == 1
        plain = plain and decodes
        if block_size and plain and prefix and shape.group <= min(prefix.rows // 2, decode.rows):
            sizes = sharing_requests or max_requests, max_tiles(decode), block_size
            self.cascade = CascadePlanner(shape, (prefix, decode), runtime, sizes, self.device)


@dataclass(frozen=True)
class Pass:
    """One launch of the attention kernel, with upper bounds for its grid and its merge's."""

    buffers: PassBuffers
    tile: AttentionTile
    work_tiles: torch.Tensor  # the table of work tiles
    max_work_tiles: int
    max_merges: int = 0
    max_rows: int = 0  # the most rows of a partial that are in use
    upcaster: CacheUpcaster | None = None  # in the pass over upcast blocks
    members: torch.Tensor | None = None  # in cascade attention's prefix pass
    overlap: bool = False  # It skips the PDL wait for the pass before it.


class Source(NamedTuple):
    """A tensor that a plan was made from. Holding it keeps its address from being reused."""

    name: str
    tensor: torch.Tensor
    address: int
    version: int | None  # torch's count of writes in place, which inference mode does not keep

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> "Source":
        counted = not (torch.is_inference_mode_enabled() or tensor.is_inference())
        return cls(name, tensor, tensor.data_ptr(), tensor._version if counted else None)


@dataclass(frozen=True, eq=False)
class AttentionPlan:
    """An opaque schedule. `paged_attention` refuses it once its workspace has made the next."""

    shape: AttentionShape
    device: torch.device
    num_tokens: int
    num_requests: int
    causal: bool
    passes: tuple[Pass, ...]
    block_size: int | None  # only under cascade attention
    workspace: AttentionWorkspace
    serial: int  # among the workspace's plans
    sources: tuple[Source, ...]  # the lengths, and under cascade attention the block table

    def check_layer(
        self,
        shape: AttentionShape,
        tokens: int,
        requests: int,
        causal: bool,
        device: torch.device,
        block_size: int,
    ) -> None:
        """Raise ValueError unless the plan was made for a call of these sizes."""
        made_for = self.shape, self.num_tokens, self.num_requests, self.causal, self.device
        if made_for != (shape, tokens, requests, causal, device):
            raise ValueError(
                f"plan was made for (shape, tokens, requests, causal, device) = {made_for}, "
                f"not {(shape, tokens, requests, causal, device)}"
            )
        if self.block_size not in (None, block_size):
            raise ValueError(f"plan was made for blocks of {self.block_size}, not {block_size}")

    def check_current(
        self, query_start_loc: torch.Tensor, seq_lens: torch.Tensor, block_table: torch.Tensor
    ) -> None:
        """Raise ValueError if the host can tell that the plan does not describe these tensors."""
        if self.serial != self.workspace.plans_made:
            raise ValueError(
                "plan is stale: its workspace has made another since. Use the latest plan, or "
                "give each plan that must stay valid an AttentionWorkspace of its own"
            )
        given = query_start_loc, seq_lens, block_table
        for (name, source, address, version), tensor in zip(self.sources, given, strict=False):
            if tensor.data_ptr() != address:
                raise ValueError(
                    f"plan was made for another {name} tensor. Pass the one that plan_attention "
                    "was given, or plan again"
                )
            if version is not None and source._version != version:
                raise ValueError(
                    f"plan is stale: {name} has been written to since. Call plan_attention again"
                )


def _max_query_tiles(
    shape: AttentionShape, tile: AttentionTile, tokens: int, requests: int, query_len: int
) -> int:
    """Bound the query tiles of `requests` of at most `query_len` tokens each, `tokens` in all."""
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


def checked_workspace(
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    shape: AttentionShape,
    num_tokens: int,
    max_query_len: int,
    causal: bool,
    workspace: AttentionWorkspace | None,
) -> AttentionWorkspace:
    """Check `plan_attention`'s arguments, and return its workspace, or a new one for None."""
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
    return workspace


@replaceable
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
    block_table: torch.Tensor | None = None,
) -> AttentionPlan:
    """Divide a batch into work tiles, without synchronising with the device.

    `num_tokens` is q's first dimension; the two maxima are upper bounds. A CUDA graph that captured
    a plan follows every later plan made in the same workspace with the same `num_tokens`, number of
    requests and `max_query_len`, and no larger a `max_seq_len`.

    Given the `block_table` that attention will read, and a workspace with a `block_size`, it plans
    cascade attention: decoding requests with a common prefix read those blocks once. A CUDA graph
    follows such plans only if it captured one, and then no others.
    """
    runtime = runtime_for("seq_lens", seq_lens)
    workspace = checked_workspace(
        query_start_loc, seq_lens, shape, num_tokens, max_query_len, causal, workspace
    )
    device, requests = workspace.device, seq_lens.shape[0]

    cascade = workspace.cascade if block_table is not None and causal and num_tokens else None
    if cascade and block_table is not None:
        check_tensor("block_table", block_table, (requests, None), (torch.int32,), device)
        cascade = cascade if 1 < requests <= cascade.max_requests else None

    workspace.plans_made += 1  # The arguments are accepted, and the last plan is now overwritten.
    sources = [Source.of("query_start_loc", query_start_loc), Source.of("seq_lens", seq_lens)]
    passes = []
    if cascade and block_table is not None:
        sources.append(Source.of("block_table", block_table))
        cascade.plan(query_start_loc, seq_lens, block_table)
        prefix_work = cascade.tile, cascade.work_tiles, cascade.max_work_tiles(requests)
        passes.append(Pass(cascade.decode, *prefix_work, members=cascade.members))

    # The passes' ranges of query lengths always cover every length, so a bound that is too small
    # costs time and never an answer.
    decode, max_decode_len = workspace.decode, workspace.decode_query_len
    if cascade:
        decode, max_decode_len = cascade.decode, 1
    if not num_tokens:
        ranges = []
    elif max_query_len <= max_decode_len and workspace.decodes:
        ranges = [(decode, 1, _ANY_LENGTH)]
    elif (requests * max_query_len == num_tokens or not workspace.decodes) and not cascade:
        ranges = [(workspace.prefill, 1, _ANY_LENGTH)]
    else:
        ranges = [(workspace.prefill, max_decode_len + 1, _ANY_LENGTH), (decode, 1, max_decode_len)]

    max_kv_len = min(max_seq_len, (shape.window or max_seq_len) + max_query_len)
    # Under cascade attention, the decodes' lengths would overstate the work that is left to them.
    shares_sms = len(ranges) > 1 and runtime.limits.dependent_launch and not cascade
    shares_sms = shares_sms and workspace.prefill.tile.hopper_keys > 0 == decode.tile.hopper_keys
    decode_cost = shares_sms * _DECODE_COST / (1 + shape.fp8_cache)
    for index, (buffers, min_len, max_len) in enumerate(ranges):
        tile = buffers.tile
        tiles = _max_query_tiles(
            shape, tile, num_tokens, min(requests + 1, num_tokens // min_len), max_len
        )
        rows = min(buffers.partial_rows, min(max_len, num_tokens) * shape.group)
        tiles_per_wave = buffers.tiles_per_wave if max_kv_len >= 2 * tile.min_split else 1
        merges = min(tiles, tiles_per_wave // 2)
        cascade_tables: tuple[torch.Tensor | None, ...] = None, None
        if cascade and buffers is decode:
            merges, cascade_tables = requests, (cascade.prefixes, cascade.members)
        divide_work_kernel[(requests + 1,)](
            query_start_loc, seq_lens, buffers.work_tiles, buffers.merges, *cascade_tables,
            requests, num_tokens, min_len, max_len, tiles_per_wave, int(causal), decode_cost,
            int(buffers is decode),
            shape.group, shape.window, tile.rows, max(tile.keys, tile.hopper_keys), tile.min_split,
        )  # fmt: skip
        bounds = max(1, tiles + tiles_per_wave - 1), merges, rows
        pass_, upcaster = Pass(buffers, tile, buffers.work_tiles, *bounds), workspace.upcaster
        if upcaster and buffers is workspace.prefill and max_query_len >= MIN_UPCAST_QUERY_LEN:
            upcaster.plan(query_start_loc, seq_lens, min_len, max_seq_len)
            passes.append(replace(pass_, work_tiles=upcaster.direct_tiles, max_merges=0))
            passes.append(replace(pass_, work_tiles=upcaster.upcast_tiles, upcaster=upcaster))
        else:
            passes.append(replace(pass_, overlap=index > 0))
    if runtime.limits.dependent_launch:
        spacer_kernel[(1,)]()  # The attention kernel reads the plan before its PDL wait.
    block_size = cascade.block_size if cascade else None
    return AttentionPlan(
        shape, device, num_tokens, requests, causal, tuple(passes), block_size,
        workspace, workspace.plans_made, tuple(sources),
    )  # fmt: skip
