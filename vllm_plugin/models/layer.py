"""One layer of the decoder. Its modules are named as Transformers' checkpoints name them."""

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.models.utils import extract_layer_index

from vllm_plugin.models.description import Family
from vllm_plugin.models.feed_forward import MixtureOfExperts, Mlp
from vllm_plugin.models.norms import Norm
from vllm_plugin.models.products import Residual
from vllm_plugin.models.self_attention import LatentSelfAttention, SelfAttention


class DecoderLayer(nn.Module):
    def __init__(self, vllm_config: VllmConfig, family: Family, prefix: str) -> None:
        super().__init__()
        outer = vllm_config.model_config.hf_config.hidden_size
        attention = LatentSelfAttention if family.latent else SelfAttention
        self.self_attn = attention(vllm_config, family, f"{prefix}.self_attn")
        self.mlp: nn.Module
        if family.experts and extract_layer_index(prefix) in family.experts.layers:
            self.mlp = MixtureOfExperts(vllm_config, family, f"{prefix}.mlp")
        else:
            self.mlp = Mlp(vllm_config, family, family.inner_size, f"{prefix}.mlp")

        # Before attention and after it, then before the MLP and after it.
        names: tuple[str | None, ...] = "input", None, "post_attention", None
        if family.output_norms:
            names = "input", "post_attention", "pre_feedforward", "post_feedforward"
        self._norms = [Norm(family, outer) if name else None for name in names]
        for name, norm in zip(names, self._norms, strict=True):
            if norm is not None:
                self.add_module(f"{name}_layernorm", norm)
        self._scale = family.residual_scale

    def forward(self, stream: torch.Tensor, positions: torch.Tensor) -> None:
        """Both blocks add to the residual stream in place."""
        before_attention, after_attention, before_mlp, after_mlp = self._norms
        self.self_attn(before_attention, Residual(stream, after_attention, self._scale), positions)
        self.mlp(before_mlp, Residual(stream, after_mlp, self._scale))
