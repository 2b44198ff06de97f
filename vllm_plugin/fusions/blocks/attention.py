"""Attention in four kernels: norm and QKV, rotary embedding and cache write, attention, output."""

from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.attention import (
    get_attention_context,
    unified_attention_with_output,
)

from vllm_plugin import ops
from vllm_plugin.attention.images import ImageAttentionImpl
from vllm_plugin.attention.layer import PagedAttentionImpl
from vllm_plugin.compat.batch import cache_scales, split_cache
from vllm_plugin.fusions.blocks.linear import Linear, Residual
from vllm_plugin.fusions.blocks.norm import Norm, rms_norm, weightless_eps
from vllm_plugin.fusions.blocks.rotary import Rotary, RotaryOfModel, own_rotary
from vllm_plugin.fusions.layer import LayerInputs
from vllm_plugin.fusions.parts import Parts, UnrecognisedError, unrecognised
from vllm_plugin.ops.matmul.activation_quant import Activations, empty_quantised
from vllm_plugin.ops.matmul.fused_quant import attention_scale_group


def _rotary(parts: Parts, of_model: RotaryOfModel) -> Rotary | None:
    own = parts.optional("rotary_emb")
    if not parts.setting("use_rope", True):
        return None
    return of_model() if own is None else own_rotary(own)


class FusedAttention:
    """With `by_head`, the first matmul gives q, k and v of one head after another.

    A layer that reads another's cache has only q. In a gated one, a gate follows each head of q.
    """

    def __init__(self, parts: Parts, rotary: RotaryOfModel, *, by_head: bool = False) -> None:
        self.attn = attn = parts.take("attn")
        is_known = type(attn) is Attention
        if not is_known or type(attn.impl) not in (PagedAttentionImpl, ImageAttentionImpl):
            raise unrecognised(attn)
        if attn.head_size_v != attn.head_size:
            raise UnrecognisedError("their keys and values, which differ in size")
        self._has_keys = attn.kv_sharing_target_layer_name is None
        self.qkv = Linear(parts.take("qkv_proj", "c_attn", *["q_proj"] * (not self._has_keys)))
        self.output = Linear(parts.take("o_proj", "c_proj"))
        parts.optional("sinks")  # The attention layer has them too.
        self.rotary, self._by_head = _rotary(parts, rotary), by_head
        self._is_gated = bool(parts.setting("attn_output_gate", False))
        self._size, kv_heads = attn.head_size, attn.num_kv_heads
        self._heads = [attn.num_heads * (1 + self._is_gated), *2 * [kv_heads * self._has_keys]]
        if not self._has_keys and "qkv_proj" in parts.names:  # vLLM 0.34 computes them in vain.
            self._heads[1:] = kv_heads, kv_heads
        if self.qkv.width != sum(self._heads) * self._size:
            raise UnrecognisedError("their QKV projection, which gives more than q, k and v")
        self._scale_group: int | None = None
        if type(attn.impl) is PagedAttentionImpl and not self._is_gated:
            self._scale_group = attention_scale_group(self._size, attn.num_heads // kv_heads)
        self._fused_norms: dict[str, Any] = {}
        self._separate_norms: list[Any] = []
        if (q_norm := parts.optional("q_norm")) is not None:
            k_norm = parts.take("k_norm") if self._has_keys else parts.optional("k_norm") or q_norm
            self._read_norms(q_norm, k_norm)
        if (v_norm := parts.optional("v_norm")) is not None:
            if weightless_eps(v_norm) != self._fused_norms.get("eps"):
                raise unrecognised(v_norm)
            self._fused_norms["norm_values"] = True
        if not self._has_keys and not self._fused_norms:
            raise UnrecognisedError("their keys and values, which are another layer's")

    def _read_norms(self, *modules: Any) -> None:
        q_norm, k_norm = norms = [rms_norm(module) for module in modules]
        if any(len(norm.weight) != self._size for norm in norms):
            # Over all heads at once. Under tensor parallelism, vLLM's module gathers them.
            self._separate_norms = [
                lambda x, module=module: module(x.flatten(1)).view(x.shape) for module in modules
            ]
        elif self.rotary is None or (q_norm.eps, q_norm.offset) != (k_norm.eps, k_norm.offset):
            self._separate_norms = [q_norm, k_norm]
        else:
            self._fused_norms = {"q_weight": q_norm.weight, "k_weight": k_norm.weight}
            self._fused_norms |= {"eps": q_norm.eps, "norm_offset": q_norm.offset}

    def _split(self, qkv: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self._by_head:
            return qkv.unflatten(1, (-1, 3, self._size)).unbind(2)
        return tuple(qkv.unflatten(1, (-1, self._size)).split_with_sizes(self._heads, 1))

    def _rotate_and_cache(
        self, positions: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> None:
        _, _, kv_cache, slots = get_attention_context(self.attn.layer_name)
        if slots is None:  # vLLM measures memory before there is a cache
            return
        k_cache, v_cache = split_cache(kv_cache, self._size)
        scales = cache_scales(self.attn)
        if self.rotary is None:
            ops.write_kv_cache(k, v, k_cache, v_cache, slots, **scales)
            return
        if not self._has_keys:
            k, v, k_cache, v_cache = k[:, :0], v[:, :0], k_cache[:, :, :0], v_cache[:, :, :0]
        axes: dict[str, Any] = {"axes": self.rotary.axes} if positions.ndim == 2 else {}
        ops.norm_rotate_and_cache(
            positions, q, k, v, self.rotary.table(), k_cache, v_cache, slots,
            neox=self.rotary.neox, **scales, **self._fused_norms, **axes,
        )  # fmt: skip

    def _attend(self, q: torch.Tensor) -> Activations:
        """Without keys and values, vLLM's layer skips its own cache write."""
        if not (self._scale_group and self.output.prefers_block_scales(q)):
            return self.attn(q, None, None)
        out = empty_quantised(q, len(q), q.shape[1] * self._size, self._scale_group)
        codes, name = out.by_head(q.shape[1]), self.attn.layer_name
        unified_attention_with_output(q, None, None, codes, name, output_block_scale=out.scales)
        return out

    def __call__(self, norm: Norm | None, residual: Residual, inputs: LayerInputs) -> None:
        q, k, v = self._split(self.qkv.project(norm, residual.stream))
        q, gate = (q[:, 0::2], q[:, 1::2]) if self._is_gated else (q, None)
        if self._separate_norms:
            q, k = self._separate_norms[0](q), self._separate_norms[1](k)
        self._rotate_and_cache(inputs.positions, q, k, v)
        if gate is None:
            self.output.add_to(residual, self._attend(q))
        else:
            attended = self.attn(q, None, None).view(gate.shape)
            self.output.add_to(residual, ops.gate_and_mul(gate, attended, "sigmoid").flatten(1))
