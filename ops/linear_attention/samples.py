"""Random layers and inputs of the gated delta net, and the error that a right kernel may have."""

import torch

from vllm_plugin.ops.linear_attention.layer import DeltaNetShape, DeltaNetWeights

# Of the norm of a head's error over the head's norm. A chunk's matmuls round their operands.
_TOLERANCES = {torch.bfloat16: 0.02, torch.float16: 0.003, torch.float32: 2e-5}


def make_weights(
    shape: DeltaNetShape, dtype: torch.dtype, device: torch.device | str
) -> DeltaNetWeights:
    """Make weights by which some heads forget within a few tokens, and others hardly at all."""
    conv = torch.randn(shape.channels, shape.conv_width, device=device) / 2
    a_log = torch.linspace(-7, 1, shape.heads, device=device)
    dt_bias, norm = (torch.randn(size, device=device) for size in (shape.heads, shape.value_size))
    return DeltaNetWeights(conv.to(dtype), a_log, dt_bias.to(dtype), norm.to(dtype))


def make_projections(
    shape: DeltaNetShape, tokens: int, dtype: torch.dtype, device: torch.device | str
) -> tuple[torch.Tensor, ...]:
    """Make qkvz and ba, as views of one tensor."""
    widths = [shape.channels + shape.heads * shape.value_size, 2 * shape.heads]
    both = torch.randn(tokens, sum(widths) + -sum(widths) % 16, device=device).to(dtype)
    return tuple(both[:, : sum(widths)].split_with_sizes(widths, 1))


def assert_heads_close(ours: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> None:
    """Compare [heads, ...] tensors, head by head."""
    errors = (ours.double() - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
    assert (errors <= _TOLERANCES[dtype]).all(), f"a head is off by {errors.max():.2e}"


def by_head(shape: DeltaNetShape, out: torch.Tensor) -> torch.Tensor:
    return out.unflatten(1, (shape.heads, -1)).transpose(0, 1)
