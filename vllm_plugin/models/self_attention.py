"""The decoder's two attention blocks."""

import copy
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention.attention import (
    get_attention_context,
    unified_attention_with_output,
)
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.models.utils import extract_layer_index

from vllm_plugin import ops
from vllm_plugin.compat.batch import cache_scales, split_cache
from vllm_plugin.models.description import Family
from vllm_plugin.models.norms import Norm
from vllm_plugin.models.products import (
    Residual,
    linear_options,
    norm_and_project,
    prefers_block_scales,
    project_and_add,
)
from vllm_plugin.ops.matmul.activation_quant import Activations, empty_quantised
from vllm_plugin.ops.matmul.formats.base import CHUNK
from vllm_plugin.ops.matmul.fused_quant import attention_scale_group

_LATENT_EPS = 1e-6  # DeepSeek's two inner norms ignore the config's


def _rope(vllm_config: VllmConfig, family: Family, size: int, prefix: str) -> Any:
    """Build a layer's rotary embedding. The worker lengthens a table that is too short."""
    given = family.ropes[extract_layer_index(prefix)]
    parameters = {key: value for key, value in given.items() if value is not None}
    if "factor" in parameters:  # vLLM takes an integer for a list.
        parameters["factor"] = float(parameters["factor"])
    positions = vllm_config.model_config.hf_config.max_position_embeddings
    return get_rope(size, positions, rope_parameters=parameters, dtype=torch.float32)


class SelfAttention(nn.Module):
    def __init__(self, vllm_config: VllmConfig, family: Family, prefix: str) -> None:
        super().__init__()
        config, size = vllm_config.model_config.hf_config, family.head_size
        outer, heads = config.hidden_size, config.num_attention_heads
        named = linear_options(vllm_config, prefix)
        self.head_size = size
        self.qkv_proj = QKVParallelLinear(
            outer, size, heads, family.kv_heads, **named("qkv_proj", family.qkv_bias)
        )
        self.o_proj = RowParallelLinear(heads * size, outer, **named("o_proj", family.output_bias))
        self.q_norm = Norm(family, size) if family.qk_norm else None
        self.k_norm = Norm(family, size) if family.qk_norm else None
        self.rotary_emb = _rope(vllm_config, family, size, prefix) if family.ropes else None

        # The family alone says which layers have a window; vLLM would add the config's to the rest.
        cache_config = copy.copy(vllm_config.cache_config)
        cache_config.sliding_window = None
        window = family.windows[extract_layer_index(prefix)] if family.windows else None
        heads, kv_heads = self.qkv_proj.num_heads, self.qkv_proj.num_kv_heads  # this rank's
        self.head_counts = (heads, kv_heads, kv_heads)
        self.attn = Attention(
            heads,
            size,
            family.scale,
            kv_heads,
            cache_config=cache_config,
            quant_config=vllm_config.quant_config,
            logits_soft_cap=family.attention_cap,
            per_layer_sliding_window=window,
            prefix=f"{prefix}.attn",
        )
        rounds = getattr(self.attn.impl, "quantises_output", False)
        self._scale_group = attention_scale_group(size, heads // kv_heads) if rounds else None

    def _attend(self, q: torch.Tensor) -> Activations:
        """Without keys and values, vLLM's layer skips its own cache write."""
        if not (self._scale_group and prefers_block_scales(self.o_proj, q)):
            return self.attn(q, None, None)
        out = empty_quantised(q, len(q), q.shape[1] * self.head_size, self._scale_group)
        codes, name = out.by_head(q.shape[1]), self.attn.layer_name
        unified_attention_with_output(q, None, None, codes, name, output_block_scale=out.scales)
        return out

    def _head_norms(self) -> dict[str, Any]:
        if self.q_norm is None or self.k_norm is None:
            return {}
        weights = {"q_weight": self.q_norm.weight, "k_weight": self.k_norm.weight}
        return {**weights, "eps": self.q_norm.eps, "norm_offset": self.q_norm.offset}

    def forward(self, norm: Norm, residual: Residual, positions: torch.Tensor) -> None:
        heads = norm_and_project(norm, self.qkv_proj, residual.stream)
        q, k, v = heads.unflatten(1, (-1, self.head_size)).split_with_sizes(self.head_counts, 1)
        _, _, kv_cache, slots = get_attention_context(self.attn.layer_name)
        if slots is not None:  # vLLM measures memory before there is a cache
            k_cache, v_cache = split_cache(kv_cache, self.head_size)
            options = cache_scales(self.attn) | self._head_norms()
            if self.rotary_emb is None:
                ops.write_kv_cache(k, v, k_cache, v_cache, slots, **options)
            else:
                table = self.rotary_emb.cos_sin_cache
                ops.norm_rotate_and_cache(
                    positions, q, k, v, table, k_cache, v_cache, slots, **options
                )
        project_and_add(self.o_proj, self._attend(q), residual)


class LatentSelfAttention(nn.Module):
    def __init__(self, vllm_config: VllmConfig, family: Family, prefix: str) -> None:
        super().__init__()
        config, sizes = vllm_config.model_config.hf_config, family.latent
        assert sizes is not None
        self.sizes, self.head_size, self.neox = sizes, family.head_size, family.neox
        outer, heads = config.hidden_size, config.num_attention_heads
        named, cached = linear_options(vllm_config, prefix), sizes.rank + sizes.rotated
        queries = heads * family.head_size
        if sizes.query_rank:
            self.fused_qkv_a_proj = MergedColumnParallelLinear(
                outer, [sizes.query_rank, cached], disable_tp=True, **named("fused_qkv_a_proj")
            )
            self.q_a_layernorm = Norm(family, sizes.query_rank, _LATENT_EPS)
            self.q_b_proj = ColumnParallelLinear(sizes.query_rank, queries, **named("q_b_proj"))
        else:
            self.kv_a_proj_with_mqa = ReplicatedLinear(outer, cached, **named("kv_a_proj_with_mqa"))
            self.q_proj = ColumnParallelLinear(outer, queries, **named("q_proj"))
        self.kv_a_layernorm = Norm(family, sizes.rank, _LATENT_EPS)
        self.kv_b_proj = ColumnParallelLinear(
            sizes.rank, heads * (sizes.plain + sizes.value_size), **named("kv_b_proj")
        )
        self.o_proj = RowParallelLinear(heads * sizes.value_size, outer, **named("o_proj"))
        self.rotary_emb = _rope(vllm_config, family, sizes.rotated, prefix)
        # vLLM's layer declares the cache and splits kv_b_proj. Our backend does all of its work.
        self.attn = MLAAttention(
            heads // get_tensor_model_parallel_world_size(),
            family.scale,
            sizes.plain,
            sizes.rotated,
            sizes.value_size,
            sizes.query_rank,
            sizes.rank,
            self.kv_b_proj,
            cache_config=vllm_config.cache_config,
            quant_config=vllm_config.quant_config,
            prefix=f"{prefix}.attn",
        )

    def forward(self, norm: Norm, residual: Residual, positions: torch.Tensor) -> None:
        sizes, stream = self.sizes, residual.stream
        if sizes.query_rank:
            both = norm_and_project(norm, self.fused_qkv_a_proj, stream)
            latent = both[:, sizes.query_rank :]
            q = norm_and_project(self.q_a_layernorm, self.q_b_proj, both[:, : sizes.query_rank])
        else:
            latent = norm_and_project(norm, self.kv_a_proj_with_mqa, stream)
            q = norm_and_project(norm, self.q_proj, stream)
        q, quantised = q.unflatten(1, (-1, self.head_size)), None
        if sizes.value_size == CHUNK and prefers_block_scales(self.o_proj, q):
            quantised = empty_quantised(q, len(q), q.shape[1] * CHUNK)
        out = self.attn.impl.cache_and_attend(
            self.attn.layer_name, positions, q, latent,
            self.kv_a_layernorm.weight, self.rotary_emb.cos_sin_cache,
            eps=_LATENT_EPS, neox=self.neox, quantised=quantised,
        )  # fmt: skip
        project_and_add(self.o_proj, out if quantised is None else quantised, residual)
