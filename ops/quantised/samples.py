"""Random quantised weights with their exact values, for conformance checks and tests."""

import torch

from vllm_plugin.ops.quantised import weights
from vllm_plugin.ops.quantised.weights import QuantisedWeight
from vllm_plugin.ops.shapes import FP8

# Each one's kind, and the inputs that share a scale.
FORMATS = {
    "FP8 by channel": ("fp8", 0),
    "FP8 in blocks": ("fp8", 128),
    "INT4 by channel": ("int4", 0),
    "INT4 in groups of 32 with zero points": ("int4", 32),
    "INT4 in groups of 64": ("int4", 64),
    "INT4 in groups of 128 with zero points": ("int4", 128),
    "MXFP4": ("mxfp4", 32),
}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def make_weight(
    name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str
) -> tuple[QuantisedWeight, torch.Tensor]:
    """A weight in one of FORMATS, and its values in float64, whose rows have norms near 1."""
    (kind, group), (*rows, depth) = FORMATS[name], shape
    groups = (*rows, weights.count_groups(depth, group))
    scales = (torch.rand(groups, device=device) + 0.5) * depth**-0.5

    def nibbles(size: tuple[int, ...]) -> torch.Tensor:
        return torch.randint(16, size, dtype=torch.uint8, device=device)

    def spread(by_group: torch.Tensor) -> torch.Tensor:
        return by_group.double().repeat_interleave(group or depth, -1)[..., :depth]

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
