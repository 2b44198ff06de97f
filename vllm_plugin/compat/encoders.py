"""Encoders that vLLM's hook for `MMEncoderAttention` does not reach by itself."""

import functools
from types import MethodType
from typing import Any

import torch
from torch import nn
from vllm.model_executor.custom_op import maybe_get_oot_by_class
from vllm.model_executor.layers.attention import MMEncoderAttention

_IMPLEMENTATION = "vllm_triton_encoder"  # its name among Transformers' attention functions


def _mask_as_cu_seqlens(*, attention_mask: torch.Tensor, **_: Any) -> torch.Tensor:
    """Turn a [batch, patches] mask into two sequences a row: an image, and the padding after it."""
    batch, patches = attention_mask.shape
    rows = torch.arange(batch + 1, device=attention_mask.device) * patches
    starts = rows.repeat_interleave(2)[:-1]
    starts[1::2] += attention_mask.sum(1)
    return starts


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cu_seqlens: torch.Tensor,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Take Transformers' [batch, heads, patches, d], and return [batch, patches, heads, d]."""
    packed = (each.transpose(1, 2).flatten(0, 1)[None] for each in (query, key, value))
    return module.attn(*packed, cu_seqlens).view(query.transpose(1, 2).shape), None


@functools.cache
def _register_with_transformers() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, _mask_as_cu_seqlens)


def _route_gemma4(attention: Any) -> None:
    """Give a layer of Gemma 4's vision tower, which is Transformers', an `MMEncoderAttention`."""
    _register_with_transformers()
    config = attention.config
    attention.attn = MMEncoderAttention(
        config.num_attention_heads,
        attention.head_dim,
        attention.scaling,
        config.num_key_value_heads,
    )
    config._attn_implementation = _IMPLEMENTATION


def adopt_encoders(built: nn.Module) -> None:
    """Put a new model's encoders on the plugin's attention, and compile its kernels.

    vLLM's profiling would compile them for one modality only, and can be turned off.
    """
    for module in list(built.modules()):
        if type(module).__name__ == "Gemma4VisionAttention":
            _route_gemma4(module)
    ours = maybe_get_oot_by_class(MMEncoderAttention)
    layers = [each for each in built.modules() if isinstance(each, MMEncoderAttention)]
    for layer in layers:
        # vLLM replaces an op by its class's name, so it misses a subclass such as Whisper's.
        if type(layer).forward_oot is MMEncoderAttention.forward_oot:
            layer._forward_method = MethodType(ours.forward_oot, layer)
    kinds = {(each.num_heads, each.num_kv_heads, each.head_size): each for each in layers}
    for (heads, kv_heads, size), layer in kinds.items():
        q, kv = (torch.zeros(1, 1, count, size, dtype=layer.dtype) for count in (heads, kv_heads))
        MMEncoderAttention.forward(layer, q, kv, kv)
