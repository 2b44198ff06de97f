"""One attention layer's calls to the kernels."""

from typing import Any

import torch
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from vllm_plugin import ops
from vllm_plugin.attention.metadata import PagedMetadata
from vllm_plugin.compat.batch import cache_scales, split_cache
from vllm_plugin.compat.config import FP8_CACHES
from vllm_plugin.errors import USE_STOCK, UnsupportedError
from vllm_plugin.ops.attention.upcast import UPCAST_BUFFER_BYTES


class PagedAttentionImpl(AttentionImpl[PagedMetadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **features: Any,
    ) -> None:
        if asked := [name for name, value in features.items() if value is not None]:
            raise UnsupportedError(
                f"vllm-triton-platform does not support the attention feature {', '.join(asked)}. "
                f"Serve a model without it, or {USE_STOCK}."
            )
        if attn_type != AttentionType.DECODER and (sliding_window or alibi_slopes is not None):
            raise UnsupportedError(
                "vllm-triton-platform does not support a sliding window or ALiBi in non-causal "
                f"attention. Serve a model without them, or {USE_STOCK}."
            )
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.head_size = head_size
        self.scale = scale
        self.kv_cache_dtype = kv_cache_dtype
        self.window = sliding_window
        self.softcap = logits_soft_cap or None  # vLLM also writes 0 for none
        self.sinks = sinks
        self.alibi_slopes = None
        if alibi_slopes is not None:
            self.alibi_slopes = torch.as_tensor(alibi_slopes, dtype=torch.float32)
        self._shape: ops.AttentionShape | None = None

    def shape_of(self, layer: Any) -> ops.AttentionShape:
        """Return the layer's shape. vLLM gives the V head size and the dtype only to `layer`."""
        if self._shape is None:
            sizes = self.num_heads, self.num_kv_heads, self.head_size, layer.head_size_v
            fp8_cache = self.kv_cache_dtype in FP8_CACHES
            self._shape = ops.AttentionShape(*sizes, layer.dtype, self.window, fp8_cache=fp8_cache)
        return self._shape

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        caches = split_cache(kv_cache, self.head_size)
        ops.write_kv_cache(key, value, *caches, slot_mapping[: key.shape[0]], **cache_scales(layer))

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: PagedMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None:  # vLLM measures memory before there is a cache
            if self.kv_cache_dtype in FP8_CACHES:
                query.new_empty(UPCAST_BUFFER_BYTES, dtype=torch.uint8)
            if output_block_scale is not None:
                output_block_scale.zero_()
            return output.zero_()
        if self.alibi_slopes is not None:
            self.alibi_slopes = self.alibi_slopes.to(query.device)
        k_cache, v_cache = split_cache(kv_cache, self.head_size)
        quantisation: dict[str, Any] = {}  # A target's own attention never gets these.
        if output_block_scale is not None:
            quantisation["out_scales"] = output_block_scale
        return ops.paged_attention(
            query,
            k_cache,
            v_cache,
            **attn_metadata.batch.arguments(),
            scale=self.scale,
            window=self.window,
            softcap=self.softcap,
            sinks=self.sinks,
            alibi_slopes=self.alibi_slopes,
            plan=attn_metadata.plans[self.shape_of(layer)],
            out=output,
            log_sums=attn_metadata.lse,
            **cache_scales(layer),
            **quantisation,
        )
