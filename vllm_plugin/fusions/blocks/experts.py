"""The routed experts of one of vLLM's MoE layers, whatever their weights' format."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from vllm_plugin import ops
from vllm_plugin.fusions.blocks.adapters import unwrapped
from vllm_plugin.fusions.blocks.joining import append_expert, is_like_an_expert
from vllm_plugin.fusions.blocks.mlp import FusedMlp
from vllm_plugin.fusions.parts import UnrecognisedError, unrecognised
from vllm_plugin.layers.experts import adapter_options, expert_options, has_adapters
from vllm_plugin.ops.matmul.activation_quant import Activations, QuantisedActivations
from vllm_plugin.ops.matmul.formats.base import QuantisedWeight
from vllm_plugin.ops.moe.quantised import EXPERT_ACTIVATIONS, experts_take_quantised


class Experts:
    def __init__(self, runner: Any) -> None:
        if type(runner := unwrapped(runner)) is not MoERunner:
            raise unrecognised(runner)
        self._routed, moe = runner.routed_experts, runner.moe_config
        self._router = runner.router
        if runner.activation.value not in EXPERT_ACTIVATIONS:
            raise UnrecognisedError("their experts' activation")
        if self._routed.apply_router_weight_on_input:
            raise UnrecognisedError("the routing weights on their experts' input")
        if runner.routed_input_transform is not None or runner.routed_output_transform is not None:
            raise UnrecognisedError("the projections around their experts")
        self.top_k: int = self._routed.top_k
        self.is_partial = moe.tp_size > 1 or moe.ep_size > 1  # to be summed over the ranks
        self.is_gathered = moe.dp_size > 1  # vLLM's layer gathers the replicas' tokens.
        self._moe = moe
        self._ids: int = self._routed.global_num_experts
        routed = self._routed
        self._weights: Any = vars(routed).get("quantised") or (routed.w13_weight, routed.w2_weight)

    def append(self, shared: FusedMlp) -> bool:
        """Make a shared expert the last of these, if it is like them, and tell whether it was."""
        routed, linears = self._routed, (shared.up, shared.down)
        if routed.expert_map is not None or self.is_gathered or self._moe.has_bias:
            return False
        if has_adapters(routed) or any(each.adapters for each in linears):
            return False
        if not all(each.is_plain and each.layer.bias is None for each in linears):
            return False
        matrices = [each.quantised or each.layer.weight for each in linears]
        is_alike = all(map(is_like_an_expert, matrices, self._weights))
        if not is_alike or shared.activation != routed.activation.value:
            return False
        owners = routed, *(each.layer for each in linears)
        pairs = zip(self._weights, matrices, strict=True)
        self._weights = [append_expert(*pair, owners) for pair in pairs]
        self._ids, self.top_k = self._ids + 1, self.top_k + 1
        return True

    def quantised_group(self, like: torch.Tensor) -> int | None:
        """Return the group in which they would quantise an input like this one, if they would."""
        w13 = self._weights[0]
        is_quantised = isinstance(w13, QuantisedWeight)
        takes = is_quantised and experts_take_quantised(w13, like, self.top_k, self._ids)
        return w13.group if takes else None

    def run(
        self,
        x: Activations,
        weights: torch.Tensor,
        ids: torch.Tensor,
        add_to: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Compute this rank's part of the weighted sum of the chosen experts."""
        if (capture := self._router.capture_fn) is not None:  # --enable-return-routed-experts
            capture(ids[:, : self._routed.top_k])
        (w13, w2), options = self._weights, expert_options(self._routed, self._moe)
        if not isinstance(w13, QuantisedWeight):
            assert isinstance(x, torch.Tensor)
            options |= adapter_options(self._routed, x)
            return ops.fused_experts(x, w13, w2, weights, ids, add_to=add_to, **options)
        options.pop("interleaved", None)  # Quantised weights are reordered as they load.
        if isinstance(x, QuantisedActivations):
            return ops.fp8_experts(x, w13, w2, weights, ids, add_to=add_to, **options)
        return ops.quantised_experts(x, w13, w2, weights, ids, add_to=add_to, **options)
