"""Latent attention (MLA) outside a fused layer, as in DeepSeek's drafter."""

from typing import Any

import torch
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper

from vllm_plugin.errors import USE_STOCK, UnsupportedError


@MultiHeadLatentAttentionWrapper.register_oot
class TritonLatentAttention(MultiHeadLatentAttentionWrapper):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.rotary_emb is None or getattr(self, "g_proj", None) is not None:
            raise UnsupportedError(
                "vllm-triton-platform does not support MLA with an output gate or without rotary "
                f"embedding. Serve another model, or {USE_STOCK}."
            )

    def forward(
        self,
        positions: torch.Tensor,
        hidden_states: torch.Tensor,
        llama_4_scaling: torch.Tensor | None = None,
        skip_o_proj: bool = False,
    ) -> torch.Tensor:
        if rank := self.q_lora_rank:
            both, _ = self.fused_qkv_a_proj(hidden_states)
            (q, _), latent = self.q_b_proj(self.q_a_layernorm(both[:, :rank])), both[:, rank:]
        else:
            (q, _), (latent, _) = self.q_proj(hidden_states), self.kv_a_proj_with_mqa(hidden_states)
        q = q.unflatten(1, (self.num_heads, -1))
        if llama_4_scaling is not None:
            q *= llama_4_scaling
        norm, rope = self.kv_a_layernorm, self.rotary_emb
        out = self.mla_attn.impl.cache_and_attend(
            self.mla_attn.layer_name, positions, q, latent, norm.weight, rope.cos_sin_cache,
            eps=norm.variance_epsilon, neox=rope.is_neox_style,
        )  # fmt: skip
        return out if skip_o_proj else self.o_proj(out)[0]
