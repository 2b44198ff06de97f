"""Kimi Linear's MLA, which has no rotary embedding. vLLM's own layer calls compiled kernels."""

from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.mla import MLAModules

from vllm_plugin.layers.latent import TritonLatentAttention


def _no_rotation(rope_size: int, positions: int) -> SimpleNamespace:
    """Stand in for a rotary embedding, with an angle of 0 in one row that all positions share."""
    row = torch.cat([torch.ones(rope_size // 2), torch.zeros(rope_size // 2)])
    return SimpleNamespace(cos_sin_cache=row.expand(positions, -1), is_neox_style=True)


class KimiLatentAttention(TritonLatentAttention):
    def __init__(self, config: Any, cache_config: Any, prefix: str) -> None:
        hidden, heads, rank = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
        nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim

        def linear(kind: Any, name: str, k: int, n: int) -> Any:
            return kind(k, n, bias=False, prefix=f"{prefix}.{name}")

        modules = MLAModules(
            q_proj=linear(ColumnParallelLinear, "q_proj", hidden, heads * (nope + rope)),
            kv_a_proj_with_mqa=linear(ReplicatedLinear, "kv_a_proj_with_mqa", hidden, rank + rope),
            kv_a_layernorm=RMSNorm(rank),
            kv_b_proj=linear(ColumnParallelLinear, "kv_b_proj", rank, heads * (nope + value)),
            o_proj=linear(RowParallelLinear, "o_proj", heads * value, hidden),
            rotary_emb=_no_rotation(rope, get_current_vllm_config().model_config.max_model_len),
            fused_qkv_a_proj=None, q_a_layernorm=None, q_b_proj=None,
            indexer=None, is_sparse=False, topk_indices_buffer=None,
        )  # fmt: skip
        super().__init__(
            hidden, heads // get_tensor_model_parallel_world_size(), (nope + rope) ** -0.5,
            nope, rope, value, None, rank, modules, cache_config, prefix=prefix,
        )  # fmt: skip


def build_latent_attention(
    replaced: Any, *, config: Any, cache_config: Any, prefix: str, **sizes_and_tuning: Any
) -> KimiLatentAttention:
    """Build our layer from the arguments of vLLM's. The sizes are the config's."""
    return KimiLatentAttention(config, cache_config, prefix)
