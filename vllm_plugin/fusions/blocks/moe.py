"""A mixture of experts that adds to the residual, which vLLM's layer cannot."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from vllm_plugin import ops
from vllm_plugin.fusions.blocks.linear import Linear, Residual
from vllm_plugin.fusions.blocks.mlp import FusedMlp
from vllm_plugin.fusions.blocks.norm import Norm
from vllm_plugin.fusions.parts import Parts, UnrecognisedError, unrecognised
from vllm_plugin.layers.experts import TritonRouter
from vllm_plugin.ops.activation.kernels import ACTIVATIONS
from vllm_plugin.ops.matmul.activation_quant import Activations, QuantisedActivations
from vllm_plugin.ops.moe.quantised import experts_take_quantised, launch_quantised_experts


def _check(runner: Any) -> None:
    if type(runner) is not MoERunner:
        raise unrecognised(runner)
    if type(runner.router) is not TritonRouter:
        raise unrecognised(runner.router)
    if runner.activation.value not in ACTIVATIONS or runner.moe_config.has_bias:
        raise UnrecognisedError("their experts' activation or biases")
    if runner.routed_input_transform is not None or runner.routed_output_transform is not None:
        raise UnrecognisedError("the projections around their experts")


class FusedExperts:
    """`scale` is its branch's, which it makes part of the top-k weights where it can."""

    def __init__(self, parts: Parts, scale: float) -> None:
        self._runner = runner = parts.take("experts")
        _check(runner)
        self._gate = Linear(parts.take("gate"))
        self._shared = self._shared_gate = None
        if parts.names & {"shared_experts", "shared_expert"}:
            self._shared = FusedMlp(parts.block("shared_experts", "shared_expert"))
            if not self._shared.down.is_plain:
                raise unrecognised(self._shared.down.layer)
        if (shared_gate := parts.optional("shared_expert_gate")) is not None:
            self._shared_gate = Linear(shared_gate)
        moe = runner.moe_config
        self._is_partial = moe.tp_size > 1 or moe.ep_size > 1
        self._folded_scale = scale if self._shared is None else 1.0
        self._router = runner.router.scaled(runner.routed_scaling_factor * self._folded_scale)

    def _inputs(
        self, norm: Norm | None, residual: Residual
    ) -> tuple[torch.Tensor, Activations, Activations]:
        """Return the inputs of the router, the routed experts and the shared one, by one kernel."""
        stream, router, shared = residual.stream, self._router, self._shared
        w13: Any = vars(self._runner.routed_experts).get("quantised", [None])[0]
        for_routed = w13 and experts_take_quantised(
            w13, stream, router.top_k, router.global_num_experts
        )
        for_shared = shared and shared.up.takes_quantised(stream, shared.activation)
        if norm is None or not (for_routed or for_shared):
            x = residual.input(norm)
            return x, x, x
        x = stream.new_empty(stream.shape)
        weight = shared.up.quantised if shared and not for_routed else w13
        quantised = norm.quantising(stream, weight.group, x)
        return x, quantised if for_routed else x, quantised if for_shared else x

    def _logits(self, x: torch.Tensor) -> torch.Tensor:
        gate = self._gate
        is_float = gate.is_plain and gate.quantised is None and gate.layer.weight.dtype == x.dtype
        if is_float and gate.layer.bias is None:
            return gate.part(x, unrounded=True)
        return gate.own_forward(x)

    def _add_shared(
        self, shared: FusedMlp, x: torch.Tensor, shared_x: Activations, total: torch.Tensor | None
    ) -> torch.Tensor:
        intermediate = shared.intermediate(None, shared_x)
        if self._shared_gate is None:
            return shared.down.part(intermediate, add_to=total)
        result, weight = shared.down.part(intermediate), self._shared_gate.own_forward(x).sigmoid_()
        return result.mul_(weight) if total is None else total.addcmul_(result, weight)

    def __call__(self, norm: Norm | None, residual: Residual, positions: torch.Tensor) -> None:
        runner, routed = self._runner, self._runner.routed_experts
        if runner.moe_config.dp_size > 1:  # vLLM's layer gathers the replicas' tokens.
            x = residual.input(norm)
            residual.add(runner(x, x if runner.gate is not None else self._logits(x)))
            return
        x, routed_x, shared_x = self._inputs(norm, residual)
        weights, ids = self._router.select_experts(x, self._logits(x))
        if self._folded_scale != 1:
            residual = residual._replace(scale=1.0)
        total = residual.stream if residual.is_plain and not self._is_partial else None
        if self._shared is not None:
            total = self._add_shared(self._shared, x, shared_x, total)
        quantised = vars(routed).get("quantised")
        w13, w2 = quantised or (routed.w13_weight, routed.w2_weight)
        run: Callable[..., Any] = ops.quantised_experts if quantised else ops.fused_experts
        total = (launch_quantised_experts if isinstance(routed_x, QuantisedActivations) else run)(
            routed_x, w13, w2, weights, ids,
            activation=routed.activation.value, expert_map=routed.expert_map, add_to=total,
        )  # fmt: skip
        if self._is_partial:
            residual.add(tensor_model_parallel_all_reduce(total))
        elif not residual.is_plain:
            residual.add(total)


def feed_forward(parts: Parts, scale: float = 1.0) -> FusedMlp | FusedExperts:
    """Read an MLP or a mixture of experts. A `scale` must be its branch's, with no norm after."""
    return FusedExperts(parts, scale) if "experts" in parts.names else FusedMlp(parts)
