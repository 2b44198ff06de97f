"""Rotary embedding's formula in plain torch, unrounded."""

import torch

from vllm_plugin.ops.precision import wide_dtype, widen


def rotate(
    positions: torch.Tensor,
    x: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    *,
    neox: bool = True,
    axes: torch.Tensor | None = None,
) -> torch.Tensor:
    """Rotate each pair of channels of [tokens, heads, d] by the angle at its token's position."""
    length, width = cos_sin_cache.shape
    # [tokens, 1 or width]: under M-RoPE, each pair has a position of its own.
    rows = positions[:, None].long() if axes is None else positions[axes.repeat(2)].T.long()
    entries = cos_sin_cache[rows.clamp(0, length - 1), torch.arange(width, device=x.device)]
    entries = widen(entries).masked_fill((rows < 0) | (rows >= length), torch.nan)
    cos, sin = entries[:, None].tensor_split(2, dim=-1)
    first = slice(0, width // 2) if neox else slice(0, width, 2)
    second = slice(width // 2, width) if neox else slice(1, width, 2)
    out = x.to(wide_dtype(), copy=True)
    x1, x2 = out[..., first], out[..., second]
    out[..., first], out[..., second] = x1 * cos - x2 * sin, x2 * cos + x1 * sin
    return out
