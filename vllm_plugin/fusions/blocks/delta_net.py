"""A gated delta net in four kernels: two projections with the norm, the layer, and its output."""

from typing import Any

import torch

from vllm_plugin.compat.delta_rule import is_delta_net
from vllm_plugin.fusions.blocks.linear import Linear, Residual
from vllm_plugin.fusions.blocks.norm import Norm
from vllm_plugin.fusions.layer import LayerInputs
from vllm_plugin.fusions.parts import unrecognised
from vllm_plugin.ops.matmul.activation_quant import Activations
from vllm_plugin.ops.shapes import M_BUCKETS


class FusedDeltaNet:
    def __init__(self, module: Any) -> None:
        if not is_delta_net(module):
            raise unrecognised(module)
        self._module, self._output = module, Linear(module.out_proj)
        self._qkvz, self._ba = Linear(module.in_proj_qkvz), Linear(module.in_proj_ba)

    def __call__(self, norm: Norm | None, residual: Residual, inputs: LayerInputs) -> None:
        x = residual.stream
        for_qkvz: Activations = x
        if norm is not None and self._qkvz.takes_quantised(x):
            x = torch.empty_like(x)
            for_qkvz, norm = norm.quantising(residual.stream, self._qkvz.quantised.group, x), None
        elif norm is not None and len(x) > M_BUCKETS[-1]:  # No matmul of that size holds the norm.
            for_qkvz = x = norm(x)
            norm = None
        ba = self._ba.project(norm, x)
        self._output.add_to(residual, self._module.mix(self._qkvz.project(norm, for_qkvz), ba))
