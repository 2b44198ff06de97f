"""Mixtures of experts. vLLM's routers and expert matmuls call its compiled extensions."""

import copy
from typing import Any, NoReturn, Self

import torch
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
from vllm.model_executor.layers.fused_moe.router.custom_routing_router import CustomRoutingRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from vllm_plugin import ops
from vllm_plugin.errors import USE_STOCK, UnsupportedError
from vllm_plugin.ops.activation.kernels import ACTIVATIONS
from vllm_plugin.ops.moe.gate_up import UNQUANTISED_ACTIVATIONS
from vllm_plugin.ops.moe.routing import SCORINGS


def _refuse(what: str) -> NoReturn:
    raise UnsupportedError(
        f"vllm-triton-platform does not support experts with {what}. "
        f"Serve another model, or {USE_STOCK}."
    )


def expert_options(layer: RoutedExperts, moe: FusedMoEConfig) -> dict[str, Any]:
    """Return those keyword arguments of `ops.fused_experts` that a layer needs."""
    options = {"activation": layer.activation.value, "expert_map": layer.expert_map}
    if moe.has_bias:
        options |= {"w13_bias": layer.w13_bias, "w2_bias": layer.w2_bias}
    if options["activation"] == "swigluoai":  # vLLM's name implies gpt-oss's layout.
        options["interleaved"] = True
    if layer.apply_router_weight_on_input:
        options["weight_on_input"] = True
    return options


def has_adapters(layer: RoutedExperts) -> bool:
    return "lora_context" in vars(layer)


def adapter_options(layer: RoutedExperts, x: torch.Tensor) -> dict[str, Any]:
    """Return the keyword argument of `ops.fused_experts` for LoRA, if this batch needs it."""
    if not has_adapters(layer) or not (lora := layer.lora_context).punica_wrapper.is_active:
        return {}
    slots = lora.punica_wrapper.token_slots[: len(x)]
    w13 = ops.Adapters(lora.w13_lora_a_stacked, lora.w13_lora_b_stacked, slots)
    return {"adapters": (w13, ops.Adapters(lora.w2_lora_a_stacked, lora.w2_lora_b_stacked, slots))}


def refuse_unsupported_experts(layer: Any, moe: Any, *, quantised: bool) -> None:
    activation = moe.activation.value
    if activation not in UNQUANTISED_ACTIVATIONS:
        _refuse(f"the activation {activation}")
    if quantised and activation not in ACTIVATIONS:
        _refuse(f"quantised weights and the activation {activation}")
    if quantised and moe.has_bias:
        _refuse("quantised weights and biases")
    if any(getattr(layer, f"swiglu_{name}") is not None for name in ("limit", "alpha", "beta")):
        _refuse("a clamped or shifted SwiGLU")


@UnquantizedFusedMoEMethod.register_oot
class TritonExpertsMethod(UnquantizedFusedMoEMethod):
    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        refuse_unsupported_experts(layer, self.moe, quantised=False)
        super().create_weights(layer, *args, **kwargs)

    @property
    def is_monolithic(self) -> bool:
        return False

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        """Run the routed experts. vLLM's layer runs the shared ones itself."""
        weights, options = (layer.w13_weight, layer.w2_weight), expert_options(layer, self.moe)
        options |= adapter_options(layer, x)
        return ops.fused_experts(x, *weights, topk_weights, topk_ids, **options)


class TritonRouter(BaseRouter):
    """Stands for any of vLLM's three top-k routers, each of which has only its own settings."""

    def __init__(self, replaced: Any) -> None:
        super().__init__(replaced.top_k, replaced.global_num_experts, replaced.eplb_state)
        if replaced.scoring_func not in SCORINGS:
            _refuse(f"{replaced.scoring_func} scores")
        for name in "_hash_indices_table", "bias_vl":
            if getattr(replaced, name, None) is not None:
                _refuse("routing by token id")
        self._method = replaced.routing_method_type
        self._settings = {
            "renormalize": replaced.renormalize,
            "scoring": replaced.scoring_func,
            "bias": getattr(replaced, "e_score_correction_bias", None),
            "scale": getattr(replaced, "routed_scaling_factor", 1.0),
            "groups": getattr(replaced, "num_expert_group", 1),
            "top_groups": getattr(replaced, "topk_group", 1),
        }
        groups = self._settings["groups"]
        if groups >= self.global_num_experts or self.global_num_experts % groups:
            self._settings |= {"groups": 1, "top_groups": 1}  # as vLLM treats these

    @property
    def routing_method_type(self) -> Any:
        return self._method

    def _compute_routing(
        self,
        hidden_states: torch.Tensor,
        router_logits: torch.Tensor,
        indices_type: torch.dtype | None,
        *,
        input_ids: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self.route(router_logits)

    def route(self, logits: torch.Tensor, **more: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return ops.route_experts(logits, self.top_k, **self._settings, **more)

    def scaled(self, factor: float) -> Self:
        """Return a router whose top-k weights are `factor` times this one's."""
        router = copy.copy(self)
        router._settings = self._settings | {"scale": self._settings["scale"] * factor}
        return router


def replace_routers(model: torch.nn.Module) -> None:
    """Give each MoE layer our router, unless the model brings its own routing function."""
    for layer in [module for module in model.modules() if isinstance(module, MoERunner)]:
        kind = type(layer.router)
        if kind in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter):
            layer.router = TritonRouter(layer.router)
        elif kind not in (CustomRoutingRouter, TritonRouter):
            _refuse(f"the router {kind.__name__}")
