"""The decoder's MLP, and its mixture of experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_world_size, tensor_model_parallel_all_reduce
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)

from vllm_plugin import ops
from vllm_plugin.models.description import Family
from vllm_plugin.models.norms import Norm
from vllm_plugin.models.products import (
    Residual,
    linear_options,
    norm_and_gate,
    norm_and_project,
    project_and_add,
    project_part,
    takes_quantised,
)
from vllm_plugin.models.quantisation import experts_quantisation, is_router_quantised
from vllm_plugin.ops.matmul.activation_quant import (
    Activations,
    QuantisedActivations,
    quantise_activations,
)
from vllm_plugin.ops.moe.quantised import experts_take_quantised, launch_quantised_experts


class Mlp(nn.Module):
    def __init__(self, vllm_config: VllmConfig, family: Family, inner: int, prefix: str) -> None:
        super().__init__()
        outer = vllm_config.model_config.hf_config.hidden_size
        named, bias = linear_options(vllm_config, prefix), family.mlp_bias
        self.activation, self.gated = family.activation, family.gated
        if family.gated:
            sizes = [inner, inner]
            self.gate_up_proj = MergedColumnParallelLinear(
                outer, sizes, **named("gate_up_proj", bias)
            )
        else:
            self.c_fc = ColumnParallelLinear(outer, inner, **named("c_fc", bias))
        self.down_proj = RowParallelLinear(inner, outer, **named("down_proj", bias))

    def inner(self, norm: Norm | None, x: Activations) -> Activations:
        if self.gated:
            assert self.activation is not None
            return norm_and_gate(norm, self.gate_up_proj, x, self.activation, self.down_proj)
        x = norm_and_project(norm, self.c_fc, x)
        if takes_quantised(self.down_proj, x):
            return quantise_activations(
                x, self.down_proj.quantised.group, activation=self.activation
            )
        return ops.gelu(x, approximate="tanh" if self.activation == "gelu_tanh" else "none")

    def forward(self, norm: Norm, residual: Residual) -> None:
        project_and_add(self.down_proj, self.inner(norm, residual.stream), residual)


class MixtureOfExperts(nn.Module):
    """vLLM's layer loads and shards the experts. Its forward pass cannot add to the stream."""

    def __init__(self, vllm_config: VllmConfig, family: Family, prefix: str) -> None:
        super().__init__()
        outer, experts = vllm_config.model_config.hf_config.hidden_size, family.experts
        assert experts is not None
        assert family.activation is not None
        self.activation, self.ranks = family.activation, get_tensor_model_parallel_world_size()
        self.top_k, self.count = experts.top_k, experts.count
        router = linear_options(vllm_config, prefix)("gate")
        self.gate = ReplicatedLinear(outer, experts.count, **router | {"quant_config": None})
        self._is_router_quantised = is_router_quantised(vllm_config, self.gate)
        if self._is_router_quantised:
            self.gate = ReplicatedLinear(outer, experts.count, **router)
        self.gate.e_score_correction_bias = None
        if experts.bias:
            bias = torch.zeros(experts.count, dtype=torch.float32)
            self.gate.e_score_correction_bias = nn.Parameter(bias, requires_grad=False)
        self.shared_experts = None
        if experts.shared_size:
            name = f"{prefix}.shared_experts"
            self.shared_experts = Mlp(vllm_config, family, experts.shared_size, name)
        self.experts = FusedMoEFactory(
            experts.count,
            experts.top_k,
            outer,
            experts.inner_size,
            renormalize=experts.renormalize,
            use_grouped_topk=True,  # the only kind that takes a scale without a bias
            num_expert_group=experts.groups,
            topk_group=experts.top_groups,
            scoring_func=experts.scoring,
            routed_scaling_factor=experts.scale,
            e_score_correction_bias=self.gate.e_score_correction_bias,
            activation=family.activation,
            quant_config=experts_quantisation(vllm_config, prefix),
            prefix=f"{prefix}.experts",
        )

    def _normed(
        self, norm: Norm, stream: torch.Tensor
    ) -> tuple[torch.Tensor, Activations, Activations]:
        """As the router, the routed experts and the shared ones take it, from one kernel."""
        w13: Any = getattr(self.experts.routed_experts, "quantised", [None])[0]
        shared: Any = self.shared_experts and self.shared_experts.gate_up_proj
        for_routed = w13 and experts_take_quantised(w13, stream, self.top_k, self.count)
        for_shared = shared and takes_quantised(shared, stream, self.activation)
        if not (for_routed or for_shared):
            x = norm(stream)
            return x, x, x
        x = stream.new_empty(stream.shape)
        rounded = norm.rounding(stream, (w13 if for_routed else shared.quantised).group, x)
        return x, rounded if for_routed else x, rounded if for_shared else x

    def forward(self, norm: Norm, residual: Residual) -> None:
        """The residual's scale is part of the routing weights."""
        routed, shared = self.experts.routed_experts, self.shared_experts
        x, routed_x, shared_x = self._normed(norm, residual.stream)
        if self._is_router_quantised:
            logits = self.gate(x)
        else:
            logits = ops.linear(x, self.gate.weight, settled_weight=True, unrounded=True)
        if self.experts.moe_config.dp_size > 1:  # vLLM's layer gathers the replicas' tokens.
            residual.stream.add_(self.experts(x, logits))
            if shared is not None:
                inner = shared.inner(None, shared_x)
                project_and_add(shared.down_proj, inner, residual._replace(scale=1))
            return
        weights, ids = self.experts.router.select_experts(x, logits)
        total = residual.stream if self.ranks == 1 else None
        if shared is not None:
            total = project_part(shared.down_proj, shared.inner(None, shared_x), total)
        quantised = getattr(routed, "quantised", None)
        w13, w2 = quantised or (routed.w13_weight, routed.w2_weight)
        run: Callable[..., Any] = ops.quantised_experts if quantised else ops.fused_experts
        total = (launch_quantised_experts if isinstance(routed_x, QuantisedActivations) else run)(
            routed_x, w13, w2, weights, ids,
            activation=self.activation, expert_map=routed.expert_map, add_to=total,
        )  # fmt: skip
        if self.ranks > 1:
            residual.stream.add_(tensor_model_parallel_all_reduce(total))
