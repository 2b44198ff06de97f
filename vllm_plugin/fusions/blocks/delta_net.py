"""A gated delta net in three kernels for decode: norm and projections, the layer, and output."""

from collections.abc import Sequence
from typing import Any

import torch

from vllm_plugin import ops
from vllm_plugin.compat.delta_rule import is_delta_net
from vllm_plugin.fusions.blocks.joining import join
from vllm_plugin.fusions.blocks.linear import Linear, Residual
from vllm_plugin.fusions.blocks.norm import Norm
from vllm_plugin.fusions.layer import LayerInputs
from vllm_plugin.fusions.parts import unrecognised
from vllm_plugin.ops.shapes import M_BUCKETS


class FusedDeltaNet:
    def __init__(self, module: Any) -> None:
        if not is_delta_net(module):
            raise unrecognised(module)
        self._module, self._output = module, Linear(module.out_proj)
        self._qkvz, self._ba = Linear(module.in_proj_qkvz), Linear(module.in_proj_ba)
        self._both: torch.Tensor | None = None
        first, second = self._qkvz.adapters, self._ba.adapters
        self._adapters = first.followed_by(second) if first and second else None
        if self._qkvz.is_bare and self._ba.is_bare and bool(first) == bool(second):
            layers = self._qkvz.layer, self._ba.layer
            self._both = join([layer.weight for layer in layers], layers)

    def _project(self, norm: Norm, x: torch.Tensor) -> Sequence[torch.Tensor]:
        if self._both is not None:
            if self._adapters and self._adapters.batch.is_active:
                adapters = self._adapters.for_tokens(x)
                both = ops.lora_linear(x, self._both, adapters, **norm.arguments())
            else:
                both = ops.linear(x, self._both, settled_weight=True, **norm.arguments())
            return both.split_with_sizes([self._qkvz.width, self._ba.width], 1)
        if self._qkvz.takes_quantised(x):
            normed = torch.empty_like(x)
            quantised = norm.quantising(x, self._qkvz.quantised.group, normed)
            return self._qkvz.project(None, quantised), self._ba.project(None, normed)
        if len(x) > M_BUCKETS[-1]:  # No matmul of that size holds the norm.
            x = norm(x)
            return self._qkvz.project(None, x), self._ba.project(None, x)
        return self._qkvz.project(norm, x), self._ba.project(norm, x)

    def __call__(self, norm: Norm | None, residual: Residual, inputs: LayerInputs) -> None:
        assert norm is not None
        self._output.add_to(residual, self._module.mix(*self._project(norm, residual.stream)))
