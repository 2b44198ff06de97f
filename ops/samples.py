"""Inputs for checking and timing kernels, and the error that a right kernel may have."""

from typing import Any

import torch
from torch import Tensor

from vllm_plugin.ops.shapes import ExpertsShape


def make_experts(
    shape: ExpertsShape, tokens: int, device: torch.device | str
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Make the positional arguments of `fused_experts`. Some experts are chosen more often."""

    def randn(*size: int, std: float = 1.0) -> Tensor:
        return torch.empty(size, dtype=shape.dtype, device=device).normal_(0, std)

    experts, hidden, intermediate, top_k, _ = shape
    logits = torch.randn(tokens, experts, device=device) + torch.randn(experts, device=device) / 2
    best, ids = logits.topk(top_k)
    w13 = randn(experts, 2 * intermediate, hidden, std=hidden**-0.5)
    w2 = randn(experts, hidden, intermediate, std=intermediate**-0.5)
    return randn(tokens, hidden), w13, w2, best.softmax(1), ids.int()


EXPERT_VARIANTS = ("gpt-oss", "Llama 4", "Nemotron-H")


def make_expert_variant(
    model: str, shape: ExpertsShape, tokens: int, device: torch.device | str
) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
    """Make the arguments and options of `fused_experts` for one of EXPERT_VARIANTS."""
    x, w13, w2, *topk = make_experts(shape, tokens, device)
    if model == "Llama 4":
        return (x, w13, w2, *topk), {"weight_on_input": True}
    if model == "Nemotron-H":
        return (x, w13[:, : shape.inner], w2, *topk), {"activation": "relu2_no_mul"}
    biases = {"w13_bias": torch.randn_like(w13[..., 0]), "w2_bias": torch.randn_like(w2[..., 0])}
    options = {**biases, "activation": "swigluoai", "interleaved": True}
    return (4 * x, w13, w2, *topk), options  # large enough for both clamps


def make_cos_sin_cache(positions: int, rotary_dim: int, device: torch.device | str) -> Tensor:
    frequencies = 10_000 ** -torch.linspace(0, 1, rotary_dim // 2, device=device)
    angles = torch.arange(positions, device=device)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def assert_rounded(actual: Tensor, expected: Tensor) -> None:
    """Assert that `actual` is the float64 `expected` after fp32 arithmetic and one rounding."""
    half_ulp = torch.finfo(actual.dtype).eps / 2
    torch.testing.assert_close(actual.double(), expected, rtol=half_ulp + 2e-6, atol=4e-6)


def assert_matmul_close(actual: Tensor, expected: Tensor, *, gated: bool) -> None:
    """Assert that each row of a matmul is within its roundings, by its norm, without outliers.

    The operand and the result are rounded. Gate and up each carry the operand's rounding, and
    through torch one of their own.
    """
    _assert_rows_close(actual, expected, roundings=5 if gated else 2)


def _assert_rows_close(actual: Tensor, expected: Tensor, roundings: int) -> None:
    tolerance = max(roundings * torch.finfo(actual.dtype).eps / 2, 1e-5)
    error, norm = (actual.double() - expected).abs(), expected.norm(dim=1, keepdim=True)
    allowed = 4 * tolerance * (expected.abs() + 2 * norm / expected.shape[1] ** 0.5)
    if not (error.norm(dim=1, keepdim=True) <= tolerance * norm).all() or (error > allowed).any():
        worst = (error.norm(dim=1, keepdim=True) / norm).max()
        raise AssertionError(f"a row is off by {worst:.1e} of its norm, {error.max():.1e} at most")


def assert_experts_close(actual: Tensor, expected: Tensor) -> None:
    """Allow three roundings: of the gated activation, each expert's result, and the sum."""
    _assert_rows_close(actual, expected, roundings=3)
