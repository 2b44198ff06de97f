"""One MLA layer's calls to the kernels."""

from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder
from vllm.v1.attention.backend import MLAAttentionImpl

from vllm_plugin import ops
from vllm_plugin.attention.mla.chunks import EXPANDED_BLOCK_SIZE
from vllm_plugin.attention.mla.metadata import MLAMetadata
from vllm_plugin.compat.batch import cache_scales, typed
from vllm_plugin.compat.config import FP8_CACHES
from vllm_plugin.ops.matmul.activation_quant import QuantisedActivations, quantise_activations
from vllm_plugin.ops.matmul.hopper.tiles import MAX_M_BUCKET, PERSISTENT_M_BUCKETS
from vllm_plugin.ops.matmul.mla_values import quantise_latent_values

_MAX_EXPANDED_BYTES = 1 << 29


def _in_blocks(keys: torch.Tensor) -> torch.Tensor:
    """View [keys, heads, channels] as the cache of an `ExpandedChunk`."""
    return keys.unfold(0, EXPANDED_BLOCK_SIZE, 1).permute(0, 3, 1, 2)


def _zero_from(token: int, out: torch.Tensor, scales: torch.Tensor | None) -> None:
    out[token:].zero_()
    if scales is not None:
        scales[token:].zero_()


class MLAImpl(MLAAttentionImpl[MLAMetadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        *_: Any,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        **unused: Any,
    ) -> None:
        config = get_current_vllm_config()
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.kv_cache_dtype, dtype = kv_cache_dtype, config.model_config.dtype
        self.absorbed_shape = ops.AttentionShape(
            num_heads, 1, kv_lora_rank, kv_lora_rank, dtype, None, qk_rope_head_dim,
            latent=True, fp8_cache=kv_cache_dtype in FP8_CACHES,
        )  # fmt: skip
        self.expanded_shape = ops.AttentionShape(
            num_heads, num_heads, qk_nope_head_dim, v_head_dim, dtype, None, qk_rope_head_dim
        )
        # No more than vLLM expands when it measures memory, unless a step's new tokens need it.
        self._token_size = num_heads * (qk_nope_head_dim + v_head_dim) + head_size
        profiled = MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size(config)
        self.max_expanded_tokens = max(
            min(profiled, _MAX_EXPANDED_BYTES // (self._token_size * dtype.itemsize)),
            config.scheduler_config.max_num_batched_tokens + 3 * config.cache_config.block_size,
        )

    def shape_of(self, layer: Any) -> ops.AttentionShape:
        return self.absorbed_shape

    def warm_up(self, layer: Any) -> None:
        """Compile a quantised kv_b_proj, which has a tile for each bucket of keys."""
        latents = layer.W_UV.new_zeros((MAX_M_BUCKET, self.head_size))
        for keys in PERSISTENT_M_BUCKETS:
            layer.kv_b_proj(latents[:keys, : self.absorbed_shape.head_size])

    def cache_and_attend(
        self,
        layer_name: str,
        positions: torch.Tensor,
        q: torch.Tensor,
        latent: torch.Tensor,
        norm_weight: torch.Tensor,
        cos_sin_cache: torch.Tensor,
        *,
        eps: float,
        neox: bool,
        quantised: QuantisedActivations | None = None,
    ) -> torch.Tensor:
        """Apply the rotary embedding, normalise and cache `latent`, and compute attention.

        q is [tokens, heads, nope + rope]. If `quantised` is given, the output is quantised into it,
        with a scale for each head.
        """
        shape, (_, layer, cache, slots) = self.expanded_shape, get_attention_context(layer_name)
        if slots is not None:
            ops.write_latent_cache(
                positions, q[..., shape.head_size :], latent, norm_weight, cos_sin_cache,
                typed(cache), slots, eps=eps, neox=neox, scale=cache_scales(layer)["k_scale"],
            )  # fmt: skip
        if quantised is None:
            out, scales = q.new_empty((*q.shape[:2], shape.value_size)), None
        else:
            out, scales = quantised.by_head(shape.heads), quantised.scales
        self.attend(layer_name, q, out, scales)
        return out.flatten(1)

    @eager_break_during_capture
    def attend(
        self, layer_name: str, q: torch.Tensor, out: torch.Tensor, scales: torch.Tensor | None
    ) -> None:
        metadata, layer, cache, _ = get_attention_context(layer_name)
        if metadata is None:  # vLLM measures memory before there is a cache
            unquantised = 0 if scales is None else out.numel()
            keys = self.max_expanded_tokens + EXPANDED_BLOCK_SIZE  # with a chunk's padding
            q.new_empty(keys * self._token_size + unquantised)
            _zero_from(0, out, scales)
        else:
            self.attend_over(cache, metadata, layer, q, out, scales)

    def attend_over(
        self,
        cache: torch.Tensor,
        metadata: MLAMetadata,
        layer: Any,
        q: torch.Tensor,
        out: torch.Tensor,
        scales: torch.Tensor | None = None,
    ) -> None:
        """Compute the absorbed requests, then the expanded ones. With `scales`, `out` is FP8."""
        if (
            scales is not None and len(metadata.expanded_chunks) > 1
        ):  # Chunks merge into the same rows.
            self.attend_over(cache, metadata, layer, q, unquantised := q.new_empty(out.shape))
            quantised = QuantisedActivations(out.flatten(1), scales, out.shape[2], q.dtype)
            quantise_activations(unquantised.flatten(1), quantised.group, out=quantised)
            return
        nope_size = self.expanded_shape.head_size
        if tokens := metadata.batch.num_tokens:
            absorbed = torch.bmm(q[:tokens, :, :nope_size].transpose(0, 1), layer.W_UK_T)
            queries = absorbed.transpose(0, 1), q[:tokens, :, nope_size:]
            latents, _ = self.forward_mqa(queries, cache, metadata, layer)
            if scales is None:
                torch.bmm(latents.transpose(0, 1), layer.W_UV, out=out[:tokens].transpose(0, 1))
            else:
                quantise_latent_values(latents, layer.W_UV, out, scales)
        if metadata.expanded_chunks:
            self._attend_expanded(cache, metadata, layer, q, out, scales)

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: MLAMetadata, layer: Any
    ) -> tuple[torch.Tensor, None]:
        """Compute absorbed attention in the latent space. `q` is its (nope, rope) parts."""
        shape, batch = self.absorbed_shape, attn_metadata.batch
        sizes = shape.head_size, shape.rest_size
        latents, k_rope = typed(kv_c_and_k_pe_cache).unsqueeze(2).split_with_sizes(sizes, 3)
        out = ops.paged_attention(
            q[0], latents, None, **batch.arguments(), scale=self.scale,
            q_rest=q[1], k_rest=k_rope, plan=attn_metadata.plans[shape], **cache_scales(layer),
        )  # fmt: skip
        return out, None

    def _attend_expanded(
        self,
        cache: torch.Tensor,
        metadata: MLAMetadata,
        layer: Any,
        q: torch.Tensor,
        out: torch.Tensor,
        scales: torch.Tensor | None,
    ) -> None:
        """Up-project each chunk's latents to keys and values, attend, and merge by LSE."""
        shape, rank = self.expanded_shape, self.absorbed_shape.head_size
        lse = None
        if scales is None:
            lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
        for chunk in metadata.expanded_chunks:
            batch, latents = chunk.batch, cache.index_select(0, chunk.blocks)
            if latents.dtype != q.dtype:
                latents = typed(latents).to(q.dtype).mul_(cache_scales(layer)["k_scale"])
            tokens = slice(chunk.first_token, chunk.first_token + batch.num_tokens)
            latents = latents.flatten(0, 1)
            expanded = layer.kv_b_proj(latents[:, :rank])
            expanded = expanded[0] if isinstance(expanded, tuple) else expanded  # with its bias
            expanded = _in_blocks(expanded.view(len(latents), shape.heads, -1))
            k, v = expanded.split_with_sizes((shape.head_size, shape.value_size), 3)
            ops.paged_attention(
                q[tokens, :, : shape.head_size], k, v, **batch.arguments(), scale=self.scale,
                q_rest=q[tokens, :, shape.head_size :],
                k_rest=_in_blocks(latents[:, None, rank:].expand(-1, shape.heads, -1)),
                log_sums=None if lse is None else lse[tokens],
                out_scales=None if scales is None else scales[tokens],
                out=out[tokens], plan=metadata.plan(chunk),
            )  # fmt: skip
            del latents, expanded, k, v  # or two chunks' would be held at once
        if tokens.stop < out.shape[0]:
            _zero_from(tokens.stop, out, scales)
