"""Llama 4's chunked local attention, in which a token attends only within its own chunk.

Each chunk that a request's new tokens reach becomes a request of its own. vLLM makes those on the
host, which waits for the device and rules out full CUDA graphs.
"""

import copy
import functools
from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import subclass_attention_backend

from vllm_plugin.attention.metadata import PagedMetadata, PagedMetadataBuilder
from vllm_plugin.compat.batch import Batch
from vllm_plugin.ops.shapes import ceil_div


class ChunkedMetadataBuilder(PagedMetadataBuilder):
    chunk_size: ClassVar[int]
    supports_draft_decode_metadata_update = False  # Its metadata no longer has the real lengths.

    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        config = copy.copy(vllm_config)  # with room for every chunk
        config.scheduler_config = scheduler = copy.copy(config.scheduler_config)
        scheduler.max_num_seqs *= self._most_chunks(scheduler.max_num_batched_tokens)
        super().__init__(kv_cache_spec, layer_names, config, device)
        # CUDA graphs hold these addresses.
        rows, blocks = scheduler.max_num_seqs, self.chunk_size // kv_cache_spec.block_size
        self._starts, self._seq_lens, self._table = (
            torch.zeros(size, dtype=torch.int32, device=device)
            for size in (rows + 1, rows, (rows, blocks))
        )
        self._counting = torch.arange(max(rows, blocks), device=device)

    def _most_chunks(self, query_len: int) -> int:
        return 1 + ceil_div(max(query_len - 1, 0), self.chunk_size)

    def _split(self, batch: Batch) -> Batch:
        """Give every request as many rows as the longest query may need. Spare ones are empty."""
        size, blocks = self.chunk_size, self._table.shape[1]
        # Steps with fewer drafts than others may replay the same graph.
        decode_len = 1 + self.vllm_config.num_speculative_tokens
        chunks = self._most_chunks(max(batch.max_query_len, decode_len))
        rows = len(batch.seq_lens) * chunks
        starts, seq_lens, table = (
            self._starts[: rows + 1],
            self._seq_lens[:rows],
            self._table[:rows],
        )

        end = batch.seq_lens[:, None]  # positions, as [requests, 1] or [requests, chunks]
        first = (end - batch.query_start_loc.diff()[:, None]).clamp_(min=0)
        chunk = first // size + self._counting[:chunks]
        chunk_start = chunk * size
        earlier_queries = chunk_start.clamp(first, end) - first
        starts[:-1] = (batch.query_start_loc[:-1, None] + earlier_queries).flatten()
        starts[-1:] = batch.query_start_loc[-1:]
        seq_lens.copy_((end - chunk_start).clamp_(0, size).flatten())
        columns = (chunk[..., None] * blocks + self._counting[:blocks]).flatten(1)
        columns.clamp_(max=batch.block_table.shape[1] - 1)
        table.copy_(batch.block_table.gather(1, columns).view_as(table))
        return replace(
            batch, query_start_loc=starts, seq_lens=seq_lens, block_table=table,
            max_seq_len=min(batch.max_seq_len, size), cascade=False,
        )  # fmt: skip

    def plan(self, batch: Batch) -> PagedMetadata:
        return super().plan(self._split(batch))


@functools.cache
def chunked_backend(replaced: Any, backend: Any, chunk_size: int) -> Any:
    """Return `backend` with a builder for chunks of `chunk_size` tokens."""
    builder = type("ChunkedMetadataBuilder", (ChunkedMetadataBuilder,), {"chunk_size": chunk_size})
    return subclass_attention_backend(f"Chunked{chunk_size}", backend, builder)
