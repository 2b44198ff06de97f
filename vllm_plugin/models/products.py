"""vLLM's parallel linear layers, run through `ops.linear` so that their neighbours are fused in.

A quantised layer takes `ops.quantised_linear`. One that is wrapped, as LoRA wraps it, runs its own
code instead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from vllm_plugin import ops
from vllm_plugin.models.norms import Norm
from vllm_plugin.ops.activation.kernels import activate_and_mul
from vllm_plugin.ops.matmul import fused_quant
from vllm_plugin.ops.matmul.activation_quant import Activations, QuantisedActivations
from vllm_plugin.ops.matmul.dispatch import matmul
from vllm_plugin.ops.matmul.epilogue import Epilogue
from vllm_plugin.ops.matmul.input_norm import NO_NORM


def linear_options(vllm_config: VllmConfig, prefix: str) -> Callable[..., dict[str, Any]]:
    """The arguments that a block's linear layers share, by each one's name."""
    shared = {"quant_config": vllm_config.quant_config, "return_bias": False}
    return lambda name, bias=False: {**shared, "prefix": f"{prefix}.{name}", "bias": bias}


def _is_plain(layer: nn.Module) -> bool:
    return isinstance(layer, LinearBase) and (
        type(layer.quant_method) is UnquantizedLinearMethod or hasattr(layer, "quantised")
    )


def _product(layer: Any, x: Activations, bias: torch.Tensor | None, **fused: Any) -> torch.Tensor:
    if isinstance(x, QuantisedActivations):
        epilogue = Epilogue(bias, fused.get("activation"), fused.get("add_to"))
        return cast(torch.Tensor, matmul(x, layer.quantised, epilogue))
    if type(layer.quant_method) is UnquantizedLinearMethod:
        return ops.linear(x, layer.weight, bias, settled_weight=True, **fused)
    return ops.quantised_linear(x, layer.quantised, bias, **fused)


def _quantised(layer: Any) -> bool:
    return "quantised" in vars(layer) and _is_plain(layer)


def takes_quantised(layer: Any, like: Activations, activation: str | None = None) -> bool:
    """Whether a kernel that sees whole rows should round them to FP8 for this layer."""
    return _quantised(layer) and fused_quant.takes_quantised(layer.quantised, like, activation)


def prefers_block_scales(layer: Any, like: Activations) -> bool:
    """The same for a kernel that sees only blocks of a row."""
    return _quantised(layer) and fused_quant.prefers_block_scales(layer.quantised, like)


def norm_and_project(
    norm: Norm | None, layer: Any, x: Activations, activation: str | None = None
) -> torch.Tensor:
    """For a column-parallel or replicated layer. An activation gates."""
    if isinstance(x, QuantisedActivations):  # and normed
        return _product(layer, x, layer.bias, activation=activation)
    plain = _is_plain(layer)
    if norm is not None and (norm.bias is not None or not plain):
        rounds = takes_quantised(layer, x, activation)
        x, norm = norm.rounding(x, layer.quantised.group) if rounds else norm(x), None
    if not plain:
        return layer(x) if activation is None else activate_and_mul(layer(x), activation)
    fused: dict[str, Any] = {}
    if norm is not None:
        fused = {"norm_weight": norm.weight, "eps": norm.eps, "norm_offset": norm.offset}
    return _product(layer, x, layer.bias, activation=activation, **fused)


def norm_and_gate(
    norm: Norm | None, layer: Any, x: Activations, activation: str, following: Any
) -> Activations:
    """The input of the `following` layer."""
    can_fuse = _quantised(layer) and (norm is None or norm.bias is None)
    if can_fuse and prefers_block_scales(following, x):
        fused = NO_NORM if norm is None else norm.fused()
        return matmul(x, layer.quantised, Epilogue(layer.bias, activation, quantise=True), fused)
    return norm_and_project(norm, layer, x, activation)


def project_part(layer: Any, x: Activations, add_to: torch.Tensor | None = None) -> torch.Tensor:
    """This rank's part of a plain row-parallel layer's result."""
    bias = None if layer.tp_rank else layer.bias
    return _product(layer, x, bias, add_to=add_to)


class Residual(NamedTuple):
    """The stream, and what a block's result goes through before it is added there."""

    stream: torch.Tensor
    norm: Norm | None
    scale: float


def project_and_add(layer: Any, x: Activations, residual: Residual) -> None:
    """For a row-parallel layer."""
    stream, norm, scale = residual
    if not _is_plain(layer):
        result = layer(x)
    elif layer.tp_size > 1:
        # Inside the sum over ranks, the stream would be rounded once for each.
        result = tensor_model_parallel_all_reduce(project_part(layer, x))
    elif norm is None and scale == 1:
        project_part(layer, x, add_to=stream)
        return
    else:
        result = project_part(layer, x)
    if norm is None:
        stream.add_(result, alpha=scale)
    else:
        ops.rms_norm_into(stream, result, norm.weight, norm.eps, weight_offset=norm.offset)


class TritonLogitsProcessor(LogitsProcessor):
    def _apply_head(
        self, lm_head: Any, hidden_states: torch.Tensor, embedding_bias: torch.Tensor | None
    ) -> torch.Tensor:
        plain = type(lm_head.quant_method) in (UnquantizedEmbeddingMethod, UnquantizedLinearMethod)
        if plain and self.head_dtype in (None, hidden_states.dtype):
            return ops.linear(hidden_states, lm_head.weight, embedding_bias, settled_weight=True)
        return super()._apply_head(lm_head, hidden_states, embedding_bias)
