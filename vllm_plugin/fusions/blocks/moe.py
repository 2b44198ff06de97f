"""A mixture of experts that adds to the residual, which vLLM's layer cannot."""

import torch

from vllm_plugin import ops
from vllm_plugin.fusions.blocks.experts import Experts
from vllm_plugin.fusions.blocks.joining import join
from vllm_plugin.fusions.blocks.linear import Linear, Residual
from vllm_plugin.fusions.blocks.mlp import FusedMlp
from vllm_plugin.fusions.blocks.norm import Norm
from vllm_plugin.fusions.layer import LayerInputs
from vllm_plugin.fusions.parts import Parts, unrecognised
from vllm_plugin.layers.experts import TritonRouter
from vllm_plugin.ops.matmul.activation_quant import Activations


class FusedExperts:
    """`scale` is its branch's, which it makes part of the top-k weights where it can."""

    def __init__(self, parts: Parts, scale: float) -> None:
        self._runner = runner = parts.take("experts")
        self._experts = Experts(runner)
        if type(runner.router) is not TritonRouter:
            raise unrecognised(runner.router)
        self._gate = Linear(parts.take("gate", "router"))
        self._shared = self._shared_gate = None
        shared_gate = parts.optional("shared_expert_gate")
        if parts.names & {"shared_experts", "shared_expert"}:
            self._shared = FusedMlp(parts.block("shared_experts", "shared_expert"))
            if not self._shared.down.is_plain:
                raise unrecognised(self._shared.down.layer)
            self._shared_gate = None if shared_gate is None else Linear(shared_gate)
        self._folded_scale = scale if self._shared is None else 1.0
        self._router = runner.router.scaled(runner.routed_scaling_factor * self._folded_scale)
        self._both_gates: torch.Tensor | None = None
        if self._shared is not None and self._shared_gate is not None:
            self._append_shared(self._shared, self._shared_gate)

    def _append_shared(self, shared: FusedMlp, gate: Linear) -> None:
        """Where they fit, make the shared expert one more expert, and its gate one more logit."""
        layers = self._gate.layer, gate.layer
        is_bare = all(each.is_bare and not each.adapters for each in (self._gate, gate))
        if (
            is_bare
            and layers[0].weight.dtype == layers[1].weight.dtype
            and self._experts.append(shared)
        ):
            rows = 16 * (self._gate.width // 16 + 1)  # so that rows of logits stay aligned
            self._both_gates = join([layer.weight for layer in layers], layers, rows)
            self._shared = None

    def _route(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self._both_gates is None:
            return self._router.route(self._gate.logits(x))
        logits = ops.linear(x, self._both_gates, settled_weight=True, unrounded=True)
        routed = self._gate.width
        return self._router.route(logits[:, :routed], shared_logits=logits[:, routed : routed + 1])

    def _inputs(
        self, norm: Norm | None, residual: Residual
    ) -> tuple[torch.Tensor, Activations, Activations]:
        """Return the inputs of the router, the routed experts and the shared one, by one kernel."""
        stream, shared = residual.stream, self._shared
        routed_group, shared_group = self._experts.quantised_group(stream), None
        if shared and shared.up.takes_quantised(stream, shared.activation):
            shared_group = shared.up.quantised.group
        group = shared_group if routed_group is None else routed_group
        if norm is None or group is None:
            x = residual.input(norm)
            return x, x, x
        x = stream.new_empty(stream.shape)
        quantised = norm.quantising(stream, group, x)
        return x, x if routed_group is None else quantised, x if shared_group is None else quantised

    def _add_shared(
        self, shared: FusedMlp, x: torch.Tensor, shared_x: Activations, total: torch.Tensor | None
    ) -> torch.Tensor:
        intermediate = shared.intermediate(None, shared_x)
        if self._shared_gate is None:
            return shared.down.part(intermediate, add_to=total)
        result, weight = shared.down.part(intermediate), self._shared_gate.own_forward(x).sigmoid_()
        return result.mul_(weight) if total is None else total.addcmul_(result, weight)

    def __call__(self, norm: Norm | None, residual: Residual, inputs: LayerInputs) -> None:
        runner, experts = self._runner, self._experts
        if experts.is_gathered:
            x = residual.input(norm)
            residual.add(runner(x, x if runner.gate is not None else self._gate.logits(x)))
            return
        x, routed_x, shared_x = self._inputs(norm, residual)
        weights, ids = self._route(x)
        if self._folded_scale != 1:
            residual = residual._replace(scale=1.0)
        total = residual.stream if residual.is_plain and not experts.is_partial else None
        if self._shared is not None:
            total = self._add_shared(self._shared, x, shared_x, total)
        total = experts.run(routed_x, weights, ids, total)
        if experts.is_partial:
            residual.add_over_ranks(total)
        elif not residual.is_plain:
            residual.add(total)


def feed_forward(parts: Parts, scale: float = 1.0) -> FusedMlp | FusedExperts:
    """Read an MLP or a mixture of experts. A `scale` must be its branch's, with no norm after."""
    return FusedExperts(parts, scale) if "experts" in parts.names else FusedMlp(parts)
