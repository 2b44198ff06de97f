"""One layer of the decoder. Its modules are named as Transformers' checkpoints name them."""

import copy
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.models.utils import extract_layer_index

from vllm_plugin import ops
from vllm_plugin.host.batch import split_cache
from vllm_plugin.models.families import Family
from vllm_plugin.models.products import norm_and_project, project_and_add


def head_size_of(config: Any) -> int:
    stated = getattr(config, "head_dim", None)
    return int(stated or config.hidden_size // config.num_attention_heads)


class SelfAttention(nn.Module):
    def __init__(self, vllm_config: VllmConfig, family: Family, prefix: str) -> None:
        super().__init__()
        config, quant_config = vllm_config.model_config.hf_config, vllm_config.quant_config
        self.head_size = head_size_of(config)
        self.eps = config.rms_norm_eps
        self.qkv_proj = QKVParallelLinear(
            config.hidden_size,
            self.head_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            bias=family.qkv_bias,
            quant_config=quant_config,
            prefix=f"{prefix}.qkv_proj",
            return_bias=False,
        )
        self.o_proj = RowParallelLinear(
            config.num_attention_heads * self.head_size,
            config.hidden_size,
            bias=family.output_bias,
            quant_config=quant_config,
            prefix=f"{prefix}.o_proj",
            return_bias=False,
        )
        self.q_norm = RMSNorm(self.head_size, self.eps) if family.qk_norm else None
        self.k_norm = RMSNorm(self.head_size, self.eps) if family.qk_norm else None
        self.rotary_emb = get_rope(
            self.head_size,
            max(config.max_position_embeddings, vllm_config.model_config.max_model_len),
            rope_parameters=config.rope_parameters,
            dtype=torch.float32,
        )

        # The family alone says which layers have a window; vLLM would add the config's to the rest.
        cache_config = copy.copy(vllm_config.cache_config)
        cache_config.sliding_window = None
        window = family.windows[extract_layer_index(prefix)] if family.windows else None
        heads, kv_heads = self.qkv_proj.num_heads, self.qkv_proj.num_kv_heads  # this rank's
        self.head_counts = (heads, kv_heads, kv_heads)
        self.attn = Attention(
            heads,
            self.head_size,
            self.head_size**-0.5,
            kv_heads,
            cache_config=cache_config,
            quant_config=quant_config,
            per_layer_sliding_window=window,
            prefix=f"{prefix}.attn",
        )

    def forward(self, norm: RMSNorm, stream: torch.Tensor, positions: torch.Tensor) -> None:
        heads = norm_and_project(norm, self.qkv_proj, stream).unflatten(1, (-1, self.head_size))
        q, k, v = heads.split_with_sizes(self.head_counts, 1)
        _, _, kv_cache, slot_mapping = get_attention_context(self.attn.layer_name)
        if slot_mapping is not None:  # vLLM measures memory before there is a cache
            ops.norm_rotate_and_cache(
                positions,
                q,
                k,
                v,
                self.rotary_emb.cos_sin_cache,
                *split_cache(kv_cache, self.head_size),
                slot_mapping,
                q_weight=None if self.q_norm is None else self.q_norm.weight,
                k_weight=None if self.k_norm is None else self.k_norm.weight,
                eps=self.eps,
            )
        # Without keys and values, vLLM's layer skips its own cache write.
        project_and_add(self.o_proj, self.attn(q, None, None), stream)


class GatedMlp(nn.Module):
    def __init__(self, vllm_config: VllmConfig, family: Family, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        outer, inner = config.hidden_size, config.intermediate_size
        common = {
            "bias": family.mlp_bias,
            "quant_config": vllm_config.quant_config,
            "return_bias": False,
        }
        self.gate_up_proj = MergedColumnParallelLinear(
            outer, [inner, inner], prefix=f"{prefix}.gate_up_proj", **common
        )
        self.down_proj = RowParallelLinear(inner, outer, prefix=f"{prefix}.down_proj", **common)

    def forward(self, norm: RMSNorm, stream: torch.Tensor) -> None:
        inner = norm_and_project(norm, self.gate_up_proj, stream, gated=True)
        project_and_add(self.down_proj, inner, stream)


class DecoderLayer(nn.Module):
    def __init__(self, vllm_config: VllmConfig, family: Family, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = SelfAttention(vllm_config, family, f"{prefix}.self_attn")
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = GatedMlp(vllm_config, family, f"{prefix}.mlp")

    def forward(self, stream: torch.Tensor, positions: torch.Tensor) -> None:
        """Both blocks add to the residual stream in place."""
        self.self_attn(self.input_layernorm, stream, positions)
        self.mlp(self.post_attention_layernorm, stream)
