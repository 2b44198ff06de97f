"""Attention in both directions within each image of a prompt, as Gemma has it.

The causal call leaves out the keys that follow a query in its image. Read backwards, those are a
causal request again, so a second call adds them. vLLM's scheduler never ends a chunk inside an
image, and where a prefix hit does, the tokens that remain need no cached key in this call.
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
class Backwards:
    """One request for each image. Its query i is the token before its key i."""

    batch: Batch
    plans: dict[ops.AttentionShape, ops.AttentionPlan]
    query_tokens: torch.Tensor  # [queries], rows of the step
    key_slots: torch.Tensor  # [blocks, BLOCK_SIZE], slots of the cache
    warming_up: bool


@dataclass(slots=True)
class ImageMetadata(PagedMetadata):
    backwards: Backwards | None = None


def _without_window(shape: ops.AttentionShape) -> ops.AttentionShape:
    """A window only looks back."""
    return replace(shape, window=None)


class ImageMetadataBuilder(PagedMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        shapes = {_without_window(workspace.shape) for workspace in self._workspaces}
        self._backwards_workspaces = [self._make_workspace(shape) for shape in shapes]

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
        backwards = self._plan_backwards(spans, common_attn_metadata.slot_mapping)
        return ImageMetadata(causal.batch, causal.plans, backwards=backwards)

    def _plan_backwards(self, spans: list[tuple[int, int]], slots: torch.Tensor) -> Backwards:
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
        return Backwards(
            batch,
            {each.shape: plan_batch(batch, each) for each in self._backwards_workspaces},
            on_device(np.concatenate(keys) - 1, torch.int64),
            slots[on_device(np.concatenate(blocks), torch.int64)].view(-1, BLOCK_SIZE),
            self.warming_up,
        )


class ImageAttentionImpl(PagedAttentionImpl):
    rounds_output = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Gemma 4's full layers stay causal. Its own way to say so is not replayed by a graph.
        config = get_current_vllm_config().model_config.hf_text_config
        only_in_windows = getattr(config, "use_bidirectional_attention", None) == "vision"
        self.looks_ahead = self.window is not None or not only_in_windows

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
        backwards = getattr(attn_metadata, "backwards", None) if self.looks_ahead else None
        if backwards is None or backwards.warming_up:
            super().forward(layer, query, key, value, kv_cache, attn_metadata, output)
        if backwards is None:
            return output
        log_sums = query.new_full(query.shape[:2], -torch.inf, dtype=torch.float32)
        causal = replace(attn_metadata, log_sums=log_sums)
        super().forward(layer, query, key, value, kv_cache, causal, output)

        # From the cache, since a layer that shares another's has no keys of its own.
        rows, slots, block_size = backwards.query_tokens, backwards.key_slots, kv_cache.shape[2]
        blocks = kv_cache[slots // block_size, :, slots % block_size].contiguous().transpose(1, 2)
        k_cache, v_cache = split_cache(blocks, self.head_size)
        output[rows] = ops.paged_attention(
            query[rows],
            k_cache,
            v_cache,
            **backwards.batch.arguments(),
            scale=self.scale,
            softcap=self.softcap,
            plan=backwards.plans[_without_window(self.shape_of(layer))],
            out=output[rows],
            log_sums=log_sums[rows],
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
