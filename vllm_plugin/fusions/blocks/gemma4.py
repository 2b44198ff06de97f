"""The blocks that only Gemma 4 has."""

from typing import Any

import torch
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.fused_moe.config import RoutingMethodType
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter

from vllm_plugin import ops
from vllm_plugin.fusions.blocks.experts import Experts
from vllm_plugin.fusions.blocks.linear import Linear, Residual
from vllm_plugin.fusions.blocks.mlp import FusedMlp
from vllm_plugin.fusions.blocks.norm import Norm, rms_norm, weightless_eps
from vllm_plugin.fusions.layer import LayerInputs
from vllm_plugin.fusions.parts import Parts, UnrecognisedError


class PerLayerEmbedding:
    """The token's embedding for this layer, gated by the residual and projected to its size."""

    def __init__(self, layer: Parts) -> None:
        self._gate = Linear(layer.take("per_layer_input_gate"))
        self._up = Linear(layer.take("per_layer_projection"))

    def __call__(self, norm: Norm | None, residual: Residual, inputs: LayerInputs) -> None:
        if inputs.embedding is None:
            raise RuntimeError("the model gave a layer no per-layer embedding")
        gate, up = self._gate.project(norm, residual.stream), self._up
        if up.is_bare and not (up.is_partial or up.active_adapters):
            residual.add(ops.gated_linear(gate, inputs.embedding, up.layer.weight, "gelu_tanh"))
        else:
            up.add_to(residual, ops.gate_and_mul(gate, inputs.embedding, "gelu_tanh"))


class _ScaledRouter(BaseRouter):
    """A softmax over the top-k scaled logits, times a learnt scale for each expert."""

    routing_method_type = RoutingMethodType.Custom

    def __init__(self, top_k: int, logit_scale: float, expert_scales: torch.Tensor) -> None:
        super().__init__(top_k, len(expert_scales), None)
        self.logit_scale, self._expert_scales = logit_scale, expert_scales

    def _compute_routing(
        self, hidden_states: torch.Tensor, router_logits: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return ops.route_experts(
            router_logits,
            self.top_k,
            renormalize=True,
            logit_scale=self.logit_scale,
            expert_scales=self._expert_scales,
        )


class MlpAndExperts:
    """An MLP and experts side by side. The experts, and their router, have norms of their own."""

    def __init__(self, layer: Parts) -> None:
        self._mlp, self._experts = FusedMlp(layer.block("mlp")), Experts(layer.take("experts"))
        if self._experts.is_gathered:
            raise UnrecognisedError("their experts over data-parallel ranks")
        self._after_mlp = rms_norm(layer.take("post_feedforward_layernorm_1"))
        self._before = rms_norm(layer.take("pre_feedforward_layernorm_2"))
        self._after = rms_norm(layer.take("post_feedforward_layernorm_2"))
        router = layer.block("router")
        self._router_norm = Norm(router.take("scale"), weightless_eps(router.take("norm")))
        self._gate = Linear(router.take("proj"))
        router.take("root_size")  # It holds this factor.
        root_size = len(self._router_norm.weight) ** -0.5
        self._router = _ScaledRouter(
            self._experts.top_k, root_size, router.take("per_expert_scale")
        )

    def __call__(self, norm: Norm | None, residual: Residual, inputs: LayerInputs) -> None:
        stream, experts = residual.stream, self._experts
        logits = self._gate.logits(stream, self._router_norm)
        routed = experts.run(self._before(stream), *self._router.select_experts(stream, logits))
        if experts.is_partial:
            routed = tensor_model_parallel_all_reduce(routed)
        total = self._after_mlp(self._mlp.down.result(self._mlp.intermediate(norm, stream)))
        Residual(total, self._after).add(routed)
        residual.add(total)
