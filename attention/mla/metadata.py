"""The metadata that a step's MLA layers share."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_plugin import ops
from vllm_plugin.attention.metadata import PagedMetadata, PagedMetadataBuilder, plan_batch
from vllm_plugin.attention.mla.chunks import EXPANDED_BLOCK_SIZE, Chunk, divide_into_chunks
from vllm_plugin.compat.batch import Batch, describe_batch, lengths_on_host
from vllm_plugin.ops.shapes import ceil_div

# Both paths take equal FLOPs near 170 tokens, but the expanded one runs nearer peak throughput.
MAX_ABSORBED_TOKENS = 64
# A longer prompt is absorbed too if that lets its step be one CUDA graph, and costs no more than
# this many pairs of a query head and a key in a layer. On Hopper that is 100 us, by estimate: less
# than Python takes to launch the layer.
_MOST_PAIRS_IN_A_GRAPH = 1 << 25


@dataclass(frozen=True, slots=True)
class ExpandedChunk:
    """One chunk, as a batch over `blocks` up-projected, in order.

    Its table counts overlapping blocks of EXPANDED_BLOCK_SIZE keys, one starting at each key.
    `blocks` ends with padding, so that the last of those is whole.
    """

    first_token: int
    blocks: torch.Tensor
    batch: Batch


@dataclass(slots=True)
class MLAMetadata(PagedMetadata):
    """A step's MLA work. `batch` holds the leading requests, which are absorbed."""

    expanded_chunks: tuple[ExpandedChunk, ...] = ()
    workspace: ops.AttentionWorkspace | None = None
    only_plan: ops.AttentionPlan | None = None  # Several chunks share the workspace, so replan.

    @property
    def fits_a_graph(self) -> bool:
        return not self.expanded_chunks

    def plan(self, chunk: ExpandedChunk) -> ops.AttentionPlan:
        assert self.workspace is not None
        return self.only_plan or plan_batch(chunk.batch, self.workspace)


class MLAMetadataBuilder(PagedMetadataBuilder):
    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        impl = vllm_config.compilation_config.static_forward_context[layer_names[0]].impl
        self._block_size = kv_cache_spec.block_size
        self.capacity = impl.max_expanded_tokens // self._block_size  # blocks in one chunk
        self.expanded = self._make_workspace(impl.expanded_shape)
        self._max_absorbed = max(MAX_ABSORBED_TOKENS, 1 + vllm_config.num_speculative_tokens)
        self._heads = impl.absorbed_shape.heads
        self.graph_tokens = (
            0  # The runner sets it to the size of its largest graph of a whole step.
        )

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> MLAMetadata:
        batch = describe_batch(common_attn_metadata)
        if self._has_only_short_queries(batch):
            return self.plan(batch)
        return self.plan_mixed(batch, *lengths_on_host(common_attn_metadata))

    def _has_only_short_queries(self, batch: Batch) -> bool:
        return batch.max_query_len <= self._max_absorbed and not self.warming_up

    def plan_mixed(self, batch: Batch, starts: np.ndarray, seq_lens: np.ndarray) -> MLAMetadata:
        if self._has_only_short_queries(batch):
            return self.plan(batch)
        if batch.num_tokens <= self.graph_tokens and not self.warming_up:
            counts = np.diff(starts).astype(np.int64)
            pairs = counts * (seq_lens - counts // 2) * (counts > self._max_absorbed)
            if pairs.sum() * self._heads <= _MOST_PAIRS_IN_A_GRAPH:
                return self.plan(batch)
        # The shortest come first. Another order expands more, and is still correct.
        absorbed = 0 if self.warming_up else int(np.argmax(np.diff(starts) > self._max_absorbed))
        blocks = [ceil_div(length, self._block_size) for length in seq_lens[absorbed:].tolist()]
        chunks = divide_into_chunks(absorbed, blocks, self.capacity)
        expanded_chunks = tuple(self._describe_chunk(batch, starts, each) for each in chunks)
        if not self.warming_up:  # A warm-up runs every request on both paths.
            longest = int(np.diff(starts[: absorbed + 1]).max(initial=0))
            batch = Batch(
                batch.query_start_loc[: absorbed + 1], batch.seq_lens[:absorbed],
                batch.block_table[:absorbed], int(starts[absorbed]), longest, batch.max_seq_len,
            )  # fmt: skip
        metadata = replace(
            self.plan(batch), expanded_chunks=expanded_chunks, workspace=self.expanded
        )
        if len(expanded_chunks) == 1:
            return replace(metadata, only_plan=metadata.plan(expanded_chunks[0]))
        return metadata

    def plan(self, batch: Batch) -> MLAMetadata:
        planned = super().plan(batch)
        return MLAMetadata(planned.batch, planned.plans)

    def _describe_chunk(self, batch: Batch, starts: np.ndarray, chunk: Chunk) -> ExpandedChunk:
        requests, first_blocks, counts = np.array(chunk.ranges).T
        low, high, size = int(requests[0]), int(requests[-1]) + 1, self._block_size
        offsets, starts = np.cumsum(counts) - counts, starts[low : high + 1]
        rows = np.repeat(requests, counts)
        columns = np.arange(counts.sum()) + np.repeat(first_blocks - offsets, counts)
        padding = 0, ceil_div(EXPANDED_BLOCK_SIZE, size)
        rows, columns = np.pad(rows, padding, "edge"), np.pad(columns, padding, "edge")
        table = size * offsets[:, None] + np.arange(0, size * counts.max(), EXPANDED_BLOCK_SIZE)
        parts = [
            rows,
            columns,
            starts - starts[0],
            first_blocks * size,
            counts * size,
            table.ravel(),
        ]
        packed = async_tensor_h2d(np.concatenate(parts).astype(np.int32), device=self.device)
        row, column, query_starts, first_keys, lens, block_ids = packed.split(
            [len(p) for p in parts]
        )

        # The host's lengths are upper bounds, so a request's end is taken from the device's.
        seq_lens = batch.seq_lens[low:high] - first_keys if chunk.causal else lens
        longest_query, longest = int(np.diff(starts).max()), int(counts.max()) * size
        expanded = Batch(
            query_starts, seq_lens, block_ids.view(table.shape), int(starts[-1] - starts[0]),
            longest_query, longest, chunk.causal,
        )  # fmt: skip
        if self.warming_up:
            expanded = expanded.unbounded()
        return ExpandedChunk(int(starts[0]), batch.block_table[row, column], expanded)
