"""Random quantised weights with their exact values, and the conformance checks on them."""

from dataclasses import replace

import torch

from vllm_plugin import ops
from vllm_plugin.ops import reference
from vllm_plugin.ops.matmul.formats.base import QuantisedWeight
from vllm_plugin.ops.matmul.formats.registry import FORMATS
from vllm_plugin.ops.samples import assert_experts_close, assert_matmul_close, make_experts
from vllm_plugin.ops.shapes import ExpertsShape

SAMPLES = {name: weight_format for weight_format in FORMATS for name in weight_format.samples}


def make_weight(
    name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str
) -> tuple[QuantisedWeight, torch.Tensor]:
    """Make one of SAMPLES, and its values in float64, whose rows have norms near 1."""
    weight_format = SAMPLES[name]
    return weight_format.make_sample(shape, dtype, device, **weight_format.samples[name])


def _formats(dtype: torch.dtype) -> list[str]:
    """List one sample of each format that can multiply `dtype`."""
    return [next(iter(each.samples)) for each in FORMATS if dtype in each.dtypes]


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
            assert_matmul_close(out, expected, gated=True)
    # Quantising to FP8 does not change these inputs.
    weight, values = make_weight("FP8 in blocks", (256, k), dtype, device)
    x = (torch.randint(-1, 2, (100, k), device=device) * 1.75).to(dtype)
    assert_matmul_close(ops.quantised_linear(x, weight), reference.linear(x, values), gated=False)
    # Nor does quantising to INT8.
    weight, values = make_weight("INT8 by channel", (256, k), dtype, device)
    out = ops.quantised_linear(x, replace(weight, int8_inputs=True))
    assert_matmul_close(out, reference.linear(x, values), gated=False)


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
