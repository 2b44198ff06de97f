"""Random quantised weights with their exact values."""

import torch

from vllm_plugin.ops.matmul.formats.base import QuantisedWeight
from vllm_plugin.ops.matmul.formats.registry import FORMATS

SAMPLES = {name: weight_format for weight_format in FORMATS for name in weight_format.samples}


def make_weight(
    name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str
) -> tuple[QuantisedWeight, torch.Tensor]:
    """Make one of SAMPLES, and its values in float64, whose rows have norms near 1."""
    weight_format = SAMPLES[name]
    return weight_format.make_sample(shape, dtype, device, **weight_format.samples[name])
