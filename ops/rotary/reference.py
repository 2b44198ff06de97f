"""Rotary embedding in plain float64 torch, for checking the kernels."""

import torch


def rotate(
    positions: torch.Tensor, x: torch.Tensor, cos_sin_cache: torch.Tensor, *, neox: bool = True
) -> torch.Tensor:
    """Apply rotary embedding: multiply each channel pair, as a complex number, by cos + i sin."""
    rotation = torch.complex(*cos_sin_cache.double()[positions.long(), None].chunk(2, dim=-1))
    pairs = rotation.shape[-1]
    first = slice(0, pairs) if neox else slice(0, 2 * pairs, 2)
    second = slice(pairs, 2 * pairs) if neox else slice(1, 2 * pairs, 2)
    out = x.to(torch.float64, copy=True)
    rotated = torch.complex(out[..., first], out[..., second]) * rotation
    out[..., first], out[..., second] = rotated.real, rotated.imag
    return out
