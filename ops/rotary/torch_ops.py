"""The rotary ops on torch."""

import torch

from vllm_plugin.ops.attention.torch_ops import store_at_slots
from vllm_plugin.ops.fp8 import Scale
from vllm_plugin.ops.norm.reference import rms_norm
from vllm_plugin.ops.rotary.reference import rotate


def rotary_embedding(
    positions: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor | None,
    cos_sin_cache: torch.Tensor,
    *,
    neox: bool = True,
) -> None:
    for heads in q, k:
        if heads is not None:
            heads.copy_(rotate(positions, heads, cos_sin_cache, neox=neox))


def norm_rotate_and_cache(
    positions: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    *,
    q_weight: torch.Tensor | None = None,
    k_weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
    norm_values: bool = False,
    neox: bool = True,
    axes: torch.Tensor | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> None:
    def norm_and_rotate(heads: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
        if weight is not None:
            heads = rms_norm(heads, weight, eps, weight_offset=norm_offset)
        return rotate(positions, heads, cos_sin_cache, neox=neox, axes=axes)

    q.copy_(norm_and_rotate(q, q_weight))
    k.copy_(keys := norm_and_rotate(k, k_weight))
    store_at_slots(k_cache, slot_mapping, keys, k_scale)
    store_at_slots(v_cache, slot_mapping, rms_norm(v, None, eps) if norm_values else v, v_scale)


def write_latent_cache(
    positions: torch.Tensor,
    q_rest: torch.Tensor,
    latent: torch.Tensor,
    norm_weight: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    *,
    eps: float = 1e-6,
    neox: bool = False,
    scale: Scale = None,
) -> None:
    nope, rope = latent.tensor_split([len(norm_weight)], dim=1)
    q_rest.copy_(rotate(positions, q_rest, cos_sin_cache, neox=neox))
    rope.copy_(rotated := rotate(positions, rope[:, None], cos_sin_cache, neox=neox)[:, 0])
    rows = torch.cat([rms_norm(nope, norm_weight, eps), rotated], 1)
    store_at_slots(cache, slot_mapping, rows, scale)
