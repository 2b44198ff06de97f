"""An MLP in two kernels: norm, gate and up, then down and the residual."""

from typing import Any

from vllm_plugin import ops
from vllm_plugin.fusions.blocks.linear import Linear, Residual
from vllm_plugin.fusions.blocks.norm import Norm
from vllm_plugin.fusions.layer import LayerInputs
from vllm_plugin.fusions.parts import Parts, unrecognised
from vllm_plugin.ops.matmul.activation_quant import Activations, quantise_activations

# By the class's name in vLLM, torch or Transformers. None is a GELU that says which form it takes.
_ACTIVATIONS = {
    "TritonSiluAndMul": "silu",
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELU": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "TritonGeluAndMul": None,
    "GELU": None,
}


def _activation(module: Any) -> str:
    """Name an activation by its class, since no check in bf16 could tell the GELUs apart."""
    if type(module).__name__ == "ActAndMulQuant":
        module = next(module.children(), module)
    if (name := type(module).__name__) not in _ACTIVATIONS:
        raise unrecognised(module)
    return _ACTIVATIONS[name] or ("gelu_tanh" if module.approximate == "tanh" else "gelu")


class FusedMlp:
    def __init__(self, parts: Parts) -> None:
        self._is_gated = "gate_up_proj" in parts.names
        self.up = Linear(parts.take("gate_up_proj", "c_fc"))
        self.down = Linear(parts.take("down_proj", "c_proj"))
        module = parts.take("act_fn", "activation_fn", "act")
        self.activation = _activation(module)
        if self.activation == "silu" and not self._is_gated:
            raise unrecognised(module)

    def intermediate(self, norm: Norm | None, x: Activations) -> Activations:
        """Compute the input of the down projection."""
        if self._is_gated:
            return self.up.gate(norm, x, self.activation, self.down)
        x = self.up.project(norm, x)
        if self.down.takes_quantised(x):
            return quantise_activations(x, self.down.quantised.group, activation=self.activation)
        return ops.gelu(x, approximate="tanh" if self.activation == "gelu_tanh" else "none")

    def __call__(self, norm: Norm | None, residual: Residual, inputs: LayerInputs) -> None:
        self.down.add_to(residual, self.intermediate(norm, residual.stream))
