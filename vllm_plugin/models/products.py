"""vLLM's parallel linear layers, run through `ops.linear` so that their neighbours are fused in.

A layer that is quantised or wrapped, as LoRA wraps it, runs its own code instead.
"""

from typing import Any

import torch
from torch import nn
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from vllm_plugin import ops


def _is_plain(layer: nn.Module) -> bool:
    return isinstance(layer, LinearBase) and type(layer.quant_method) is UnquantizedLinearMethod


def norm_and_project(
    norm: RMSNorm, layer: Any, x: torch.Tensor, *, gated: bool = False
) -> torch.Tensor:
    """For a column-parallel layer. `gated` ends with SiLU-and-mul."""
    if not _is_plain(layer):
        out = layer(ops.rms_norm(x, norm.weight, norm.variance_epsilon))
        return ops.silu_and_mul(out) if gated else out
    return ops.linear(
        x,
        layer.weight,
        layer.bias,
        norm_weight=norm.weight,
        eps=norm.variance_epsilon,
        activation="silu" if gated else None,
        settled_weight=True,
    )


def project_and_add(layer: Any, x: torch.Tensor, stream: torch.Tensor) -> None:
    """For a row-parallel layer, whose result joins the residual stream in place."""
    if not _is_plain(layer):
        stream += layer(x)
    elif layer.tp_size == 1:
        ops.linear(x, layer.weight, layer.bias, add_to=stream, settled_weight=True)
    else:
        # Inside the sum over ranks, the stream would be rounded once for each.
        bias = None if layer.tp_rank else layer.bias
        part = ops.linear(x, layer.weight, bias, settled_weight=True)
        stream += tensor_model_parallel_all_reduce(part)


class TritonLogitsProcessor(LogitsProcessor):
    def _apply_head(
        self, lm_head: Any, hidden_states: torch.Tensor, embedding_bias: torch.Tensor | None
    ) -> torch.Tensor:
        plain = type(lm_head.quant_method) in (UnquantizedEmbeddingMethod, UnquantizedLinearMethod)
        if plain and self.head_dtype in (None, hidden_states.dtype):
            return ops.linear(hidden_states, lm_head.weight, embedding_bias, settled_weight=True)
        return super()._apply_head(lm_head, hidden_states, embedding_bias)
