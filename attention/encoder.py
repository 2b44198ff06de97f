"""Encoder-only attention: bidirectional within each request, and without a KV cache.

The kernel reads paged keys and values, so each layer first copies them into temporary blocks.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType

from vllm_plugin import ops
from vllm_plugin.attention.backend import PagedAttentionBackend
from vllm_plugin.attention.layer import PagedAttentionImpl
from vllm_plugin.attention.metadata import PagedMetadata, PagedMetadataBuilder
from vllm_plugin.compat.batch import Batch, split_cache
from vllm_plugin.ops.shapes import BLOCK_SIZE_MULTIPLE as BLOCK_SIZE
from vllm_plugin.ops.shapes import ceil_div


@dataclass(slots=True)
class EncoderMetadata(PagedMetadata):
    blocks: int = 0


class EncoderMetadataBuilder(PagedMetadataBuilder):
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.NEVER

    def plan(self, batch: Batch) -> EncoderMetadata:
        """Lay the requests out in temporary blocks, and plan non-causal attention over those."""
        starts, requests = batch.query_start_loc, len(batch.seq_lens)

        def arange(size: int) -> torch.Tensor:
            return torch.arange(size, dtype=torch.int32, device=self.device)

        # Each request starts a block. The padding after the last counts as one more.
        first_blocks, token = starts // BLOCK_SIZE + arange(requests + 1), arange(batch.num_tokens)
        request = torch.bucketize(token, starts[1:], right=True)
        slots = token + (first_blocks * BLOCK_SIZE - starts)[request]
        table = first_blocks[:-1, None] + arange(ceil_div(batch.max_query_len, BLOCK_SIZE))
        batch = replace(batch, seq_lens=starts.diff(), block_table=table, causal=False)
        planned = super().plan(batch)
        blocks = batch.num_tokens // BLOCK_SIZE + requests + 2
        return EncoderMetadata(planned.batch, planned.plans, slots, blocks=blocks)


class EncoderAttentionImpl(PagedAttentionImpl):
    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None:  # vLLM is measuring memory
            return output.zero_()
        tokens = attn_metadata.batch.num_tokens  # without a CUDA graph's padding
        output[tokens:].zero_()
        query, key, value, out = (each[:tokens] for each in (query, key, value, output))
        sizes = attn_metadata.blocks, BLOCK_SIZE, key.shape[1], key.shape[2] + value.shape[2]
        blocks = key.new_empty(sizes).transpose(1, 2)
        caches = split_cache(blocks, self.head_size)
        ops.write_kv_cache(key, value, *caches, attn_metadata.slot_mapping)
        super().forward(layer, query, key, value, blocks, attn_metadata, out)
        return output


class EncoderAttentionBackend(PagedAttentionBackend):
    forward_includes_kv_cache_update = True

    @staticmethod
    def get_impl_cls() -> type[EncoderAttentionImpl]:
        return EncoderAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[EncoderMetadataBuilder]:
        return EncoderMetadataBuilder

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type == AttentionType.ENCODER_ONLY
