"""Multi-head latent attention, with its norms fused into the matmuls and the cache write."""

from vllm_plugin.fusions.blocks.linear import Linear, Residual
from vllm_plugin.fusions.blocks.norm import Norm, rms_norm
from vllm_plugin.fusions.layer import LayerInputs
from vllm_plugin.fusions.parts import Parts, unrecognised
from vllm_plugin.layers.latent import TritonLatentAttention
from vllm_plugin.ops.matmul.activation_quant import empty_quantised
from vllm_plugin.ops.matmul.formats.base import CHUNK


class FusedMLA:
    def __init__(self, parts: Parts) -> None:
        mla = parts.take("mla_attn")  # It holds the other modules too.
        if type(mla) is not TritonLatentAttention:
            raise unrecognised(mla)
        self.attn, self._rope = mla.mla_attn, parts.take("rotary_emb")
        parts.take("kv_b_proj")  # The backend runs it.
        self._query_rank, self._head_size = mla.q_lora_rank, mla.qk_head_dim
        self._value_size = mla.v_head_dim
        self._down = Linear(parts.take("fused_qkv_a_proj", "kv_a_proj_with_mqa"))
        self._queries = Linear(parts.take("q_b_proj", "q_proj"))
        self._query_norm = rms_norm(parts.take("q_a_layernorm")) if self._query_rank else None
        self._latent_norm = rms_norm(parts.take("kv_a_layernorm"))
        self._output = Linear(parts.take("o_proj"))

    def __call__(self, norm: Norm | None, residual: Residual, inputs: LayerInputs) -> None:
        latent = self._down.project(norm, residual.stream)
        if rank := self._query_rank:
            q, latent = self._queries.project(self._query_norm, latent[:, :rank]), latent[:, rank:]
        else:
            q = self._queries.project(norm, residual.stream)
        q, quantised = q.unflatten(1, (-1, self._head_size)), None
        if self._value_size == CHUNK and self._output.prefers_block_scales(q):
            quantised = empty_quantised(q, len(q), q.shape[1] * CHUNK)
        out = self.attn.impl.cache_and_attend(
            self.attn.layer_name, inputs.positions, q, latent,
            self._latent_norm.weight, self._rope.cos_sin_cache,
            eps=self._latent_norm.eps, neox=self._rope.is_neox_style, quantised=quantised,
        )  # fmt: skip
        self._output.add_to(residual, out if quantised is None else quantised)
