"""Random quantised weights with their exact values, and the conformance checks on them."""

from dataclasses import replace

import torch

from vllm_plugin import ops
from vllm_plugin.ops import reference
from vllm_plugin.ops.quantised import weights
from vllm_plugin.ops.quantised.weights import QuantisedWeight
from vllm_plugin.ops.samples import assert_experts_close, assert_product_close, make_experts
from vllm_plugin.ops.shapes import FP8, ExpertsShape

# Each one's kind, and its group size.
FORMATS = {
    "FP8 by channel": ("fp8", 0),
    "FP8 in blocks": ("fp8", 128),
    "INT4 by channel": ("int4", 0),
    "INT4 in groups of 32 with zero points": ("int4", 32),
    "INT4 in groups of 64": ("int4", 64),
    "INT4 in groups of 128": ("int4", 128),
    "INT4 in groups of 128 with zero points": ("int4", 128),
    "MXFP4": ("mxfp4", 32),
}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def make_weight(
    name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str
) -> tuple[QuantisedWeight, torch.Tensor]:
    """Make a weight in one of FORMATS, and its values in float64, whose rows have norms near 1."""
    (kind, group), (*rows, k) = FORMATS[name], shape
    groups = (*rows, weights.count_groups(k, group))
    scales = (torch.rand(groups, device=device) + 0.5) * k**-0.5

    def nibbles(size: tuple[int, ...]) -> torch.Tensor:
        return torch.randint(16, size, dtype=torch.uint8, device=device)

    def spread(by_group: torch.Tensor) -> torch.Tensor:
        return by_group.double().repeat_interleave(group or k, -1)[..., :k]

    if kind == "fp8":
        if group:
            scales = scales[..., torch.arange(rows[-1], device=device) // 128 * 128, :]
        codes, scales = (torch.randn(shape, device=device) * 64).to(FP8), scales / 64
        return weights.fp8_weight(codes, scales, fp8_inputs=True), codes.double() * spread(scales)
    codes = nibbles(shape)
    if kind == "mxfp4":
        powers = (scales / 3).log2().round()
        numbers = torch.tensor([*_E2M1, *(-number for number in _E2M1)], device=device)
        weight = weights.mxfp4_weight(codes, (powers + 127).to(torch.uint8))
        return weight, numbers[codes.long()] * spread(2**powers)
    scales, zeros = (scales / 5).to(dtype), nibbles(groups) if "zero points" in name else None
    values = (codes.double() - (8 if zeros is None else spread(zeros))) * spread(scales)
    return weights.int4_weight(codes, scales, zeros, group), values


def _formats(dtype: torch.dtype) -> list[str]:
    """List one sample of each format that can multiply `dtype`."""
    names = ["FP8 in blocks", "INT4 in groups of 32 with zero points"]
    return names if dtype == torch.float16 else [*names, "MXFP4"]


def check_linear(device: torch.device, dtype: torch.dtype) -> None:
    """Check `quantised_linear`. A GPU gets a K that it splits, and an M for each tile."""
    k, batches = (2048, (1, 9, 20, 40, 200, 1100)) if device.type == "cuda" else (160, (9,))
    norm_weight = torch.randn(k, device=device).to(dtype)
    for name in _formats(dtype):
        weight, values = make_weight(name, (256, k), dtype, device)
        for rows in batches:
            x = torch.randn(rows, k, device=device).to(dtype)
            exact_inputs = replace(weight, fp8_inputs=False)
            out = ops.quantised_linear(x, exact_inputs, norm_weight=norm_weight, activation="silu")
            expected = reference.linear(x, values, norm_weight=norm_weight, activation="silu")
            assert_product_close(out, expected, gated=True)
    # Quantising to FP8 does not change these inputs.
    weight, values = make_weight("FP8 in blocks", (256, k), dtype, device)
    x = (torch.randint(-1, 2, (100, k), device=device) * 1.75).to(dtype)
    assert_product_close(ops.quantised_linear(x, weight), reference.linear(x, values), gated=False)


def check_experts(device: torch.device, dtype: torch.dtype) -> None:
    for name in _formats(dtype) if device.type == "cuda" else _formats(dtype)[-1:]:
        up, up_values = make_weight(name, (4, 192, 160), dtype, device)
        down, down_values = make_weight(name, (4, 160, 96), dtype, device)
        up, down = replace(up, fp8_inputs=False), replace(down, fp8_inputs=False)
        for tokens in 1, 100:
            x, _, _, topk_weights, ids = make_experts(
                ExpertsShape(4, 160, 96, 2, dtype), tokens, device
            )
            expected = reference.fused_experts(x, up_values, down_values, topk_weights, ids)
            assert_experts_close(ops.quantised_experts(x, up, down, topk_weights, ids), expected)
