"""Unquantised linear layers and heads on `ops.linear`.

Each gets a quantisation method of ours. A pluggable layer would reach only vLLM's exact classes,
and not their subclasses or what LoRA wraps.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from vllm_plugin import ops
from vllm_plugin.ops.shapes import FLOAT_DTYPES


def on_rows(matmul: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """Apply a function of [M, K] to the last dimension of x."""
    rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    out = matmul(rows if rows.stride(1) == 1 else rows.contiguous())
    return out if x.ndim == 2 else out.view(*x.shape[:-1], out.shape[1])


def _linear(layer: Any, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    weight = layer.weight
    is_matrix = weight.ndim == 2 and weight.stride(1) == 1 and weight.dtype in FLOAT_DTYPES
    if not is_matrix or x.dtype != weight.dtype or (bias is not None and bias.dtype != x.dtype):
        return F.linear(x, weight, bias)
    return on_rows(lambda rows: ops.linear(rows, weight, bias, settled_weight=True), x)


class TritonLinearMethod(UnquantizedLinearMethod):
    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return _linear(layer, x, bias)


class TritonHeadMethod(UnquantizedEmbeddingMethod):
    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return _linear(layer, x, bias)


_METHODS: dict[type, Any] = {
    UnquantizedLinearMethod: TritonLinearMethod,
    UnquantizedEmbeddingMethod: TritonHeadMethod,  # An embedding may be a tied head.
}


def replace_linear_methods(model: nn.Module) -> None:
    for layer in model.modules():
        if ours := _METHODS.get(type(vars(layer).get("quant_method"))):
            layer.quant_method = ours()
