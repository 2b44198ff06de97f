"""Bidirectional attention within each image of a prompt, as in Gemma.

The causal call leaves out the keys that follow a query in its image. In reverse order those are a
causal request again, so a second call merges them in by LSE. vLLM's scheduler never ends a chunk
inside an image, and where a prefix-cache hit does, the remaining tokens need no cached key in this
call.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from vllm.config import get_current_vllm_config
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_plugin import ops
from vllm_plugin.attention.backend import PagedAttentionBackend
from vllm_plugin.attention.layer import PagedAttentionImpl
from vllm_plugin.attention.metadata import PagedMetadata, PagedMetadataBuilder, plan_batch
from vllm_plugin.compat.batch import Batch, cache_scales, image_spans, split_cache
from vllm_plugin.ops.shapes import BLOCK_SIZE_MULTIPLE as BLOCK_SIZE
from vllm_plugin.ops.shapes import ceil_div


@dataclass(slots=True)
class ReversedImages:
    """A batch with one request for each image, reversed. Query i is the token before key i."""

    batch: Batch
    plans: dict[ops.AttentionShape, ops.AttentionPlan]
    query_tokens: torch.Tensor  # [queries], rows of the step
    key_slots: torch.Tensor  # [blocks, BLOCK_SIZE], slots of the cache
    warming_up: bool


@dataclass(slots=True)
class ImageMetadata(PagedMetadata):
    images: ReversedImages | None = None

    @property
    def fits_a_graph(self) -> bool:
        return self.images is None


def _without_window(shape: ops.AttentionShape) -> ops.AttentionShape:
    """Drop the sliding window, which limits only the keys before a query."""
    return replace(shape, window=None)


class ImageMetadataBuilder(PagedMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        shapes = {_without_window(workspace.shape) for workspace in self._workspaces}
        self._reversed_workspaces = [self._make_workspace(shape) for shape in shapes]

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> PagedMetadata:
        causal = super().build(common_prefix_len, common_attn_metadata, fast_build)
        spans = image_spans(common_attn_metadata)
        if self.warming_up and causal.batch.num_tokens > 1:
            spans = [(0, causal.batch.num_tokens - 1)]
        if not spans:
            return causal
        images = self._plan_reversed(spans, common_attn_metadata.slot_mapping)
        return ImageMetadata(causal.batch, causal.plans, images=images)

    def _plan_reversed(self, spans: list[tuple[int, int]], slots: torch.Tensor) -> ReversedImages:
        def on_device(values: np.ndarray, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return async_tensor_h2d(values.tolist(), dtype=dtype, device=self.device)

        keys = [np.arange(last, first, -1) for first, last in spans]
        lengths = np.array([len(each) for each in keys])
        blocks = [np.pad(each, (0, -len(each) % BLOCK_SIZE), "edge") for each in keys]
        first_blocks = np.cumsum([0, *map(len, blocks[:-1])]) // BLOCK_SIZE
        longest = int(lengths.max())
        width = 16 * ceil_div(longest, 16 * BLOCK_SIZE)  # Triton compiles anew for other strides.
        starts, table = np.cumsum([0, *lengths]), first_blocks[:, None] + np.arange(width)
        tensors = on_device(starts), on_device(lengths), on_device(table)
        batch = Batch(*tensors, int(starts[-1]), longest, longest)
        if self.warming_up:
            batch = batch.unbounded()
        return ReversedImages(
            batch,
            {each.shape: plan_batch(batch, each) for each in self._reversed_workspaces},
            on_device(np.concatenate(keys) - 1, torch.int64),
            slots[on_device(np.concatenate(blocks), torch.int64)].view(-1, BLOCK_SIZE),
            self.warming_up,
        )


class ImageAttentionImpl(PagedAttentionImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Gemma 4's full layers stay causal. A CUDA graph does not replay the model's own switch.
        config = get_current_vllm_config().model_config.hf_text_config
        only_in_windows = getattr(config, "use_bidirectional_attention", None) == "vision"
        self.bidirectional = self.window is not None or not only_in_windows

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
        images = getattr(attn_metadata, "images", None) if self.bidirectional else None
        if images is None or images.warming_up:
            super().forward(layer, query, key, value, kv_cache, attn_metadata, output)
        if images is None:
            return output
        lse = query.new_full(query.shape[:2], -torch.inf, dtype=torch.float32)
        causal = replace(attn_metadata, lse=lse)
        super().forward(layer, query, key, value, kv_cache, causal, output)

        # Gather from the cache, since a KV-sharing layer has no keys of its own.
        rows, slots, block_size = images.query_tokens, images.key_slots, kv_cache.shape[2]
        blocks = kv_cache[slots // block_size, :, slots % block_size].contiguous().transpose(1, 2)
        k_cache, v_cache = split_cache(blocks, self.head_size)
        output[rows] = ops.paged_attention(
            query[rows],
            k_cache,
            v_cache,
            **images.batch.arguments(),
            scale=self.scale,
            softcap=self.softcap,
            plan=images.plans[_without_window(self.shape_of(layer))],
            out=output[rows],
            log_sums=lse[rows],
            **cache_scales(layer),
        )
        return output


class ImageAttentionBackend(PagedAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[ImageAttentionImpl]:
        return ImageAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[ImageMetadataBuilder]:
        return ImageMetadataBuilder

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return False
