"""vLLM's LoRA layers on our kernels. vLLM loads the adapters into its layers' slots."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config
from vllm.lora.layers import ColumnParallelLinearWithLoRA, LoRAMapping
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.model_manager import LoRAModelManager
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from vllm_plugin import ops
from vllm_plugin.compat.lora import (
    SlotTable,
    has_half_of_stacked_experts,
    lost_parts,
    parts_of_another_width,
    slots_of,
    wrap_without_a_modular_kernel,
)
from vllm_plugin.errors import RefusedError, UnsupportedError
from vllm_plugin.layers.experts import TritonExpertsMethod
from vllm_plugin.refusals.adapters import unsupported_with_adapted_experts

_Stacks = Sequence[torch.Tensor]  # for each part, [slots, 1, rank, K] or [slots, 1, N, rank]


def without_experts(stacks: _Stacks) -> list[torch.Tensor]:
    """Drop the dimension that a linear layer's stacks have only to look like the experts'."""
    return [stack.squeeze(1) for stack in stacks]


def _rows(x: torch.Tensor) -> torch.Tensor:
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _check_plain(scale: float = 1.0, add_inputs: bool = True) -> None:
    if scale != 1 or not add_inputs:
        raise NotImplementedError("a LoRA layer that scales its adapter or overwrites its output")


def _shrink(x: torch.Tensor, a: _Stacks, slots: torch.Tensor) -> torch.Tensor:
    """Return fp32 [parts, tokens, rank], with zeros for a token without an adapter."""
    shrunk = ops.lora_shrink(x, without_experts(a), slots[: len(x)])
    return shrunk.unflatten(1, (len(a), -1)).transpose(0, 1)


class TritonPunicaWrapper(SlotTable):
    """What vLLM's LoRA layers call. Unlike vLLM's own, it never waits for the device."""

    def update_metadata(
        self,
        mapping: LoRAMapping,
        lora_index_to_id: list[int | None],
        max_loras: int,
        vocab_size: int,
        **kwargs: Any,
    ) -> None:
        tokens = slots_of(mapping.index_mapping, lora_index_to_id)
        self.set_slots(tokens, slots_of(mapping.prompt_mapping, lora_index_to_id), vocab_size)

    def _add(
        self, y: torch.Tensor, x: torch.Tensor, a: _Stacks, b: _Stacks, slots: torch.Tensor
    ) -> None:
        if self.is_active:
            x, width = _rows(x), sum(part.shape[2] for part in b)  # The logits may be padded.
            adapters = ops.Adapters(without_experts(a), without_experts(b), slots[: len(x)])
            ops.add_lora(y.view(-1, y.shape[-1])[:, :width], x, adapters)

    def add_lora_linear(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        lora_a_stacked: _Stacks,
        lora_b_stacked: _Stacks,
        scale: float,
        output_slices: tuple[int, ...],
        *,
        buffer: Any = None,
        add_inputs: bool = True,
        **kwargs: Any,
    ) -> None:
        _check_plain(scale, add_inputs)
        self._add(y, x, lora_a_stacked, lora_b_stacked, self.token_slots)

    def add_lora_logits(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        lora_a_stacked: torch.Tensor,
        lora_b_stacked: torch.Tensor,
        scale: float,
        *,
        buffer: Any = None,
        **kwargs: Any,
    ) -> None:
        _check_plain(scale)
        self._add(y, x, [lora_a_stacked], [lora_b_stacked], self.logit_slots)

    def add_shrink(
        self, y: torch.Tensor, x: torch.Tensor, lora_a_stacked: _Stacks, scale: float, **kwargs: Any
    ) -> None:
        """Shrink alone, as a fully sharded layer does before its ranks exchange the results."""
        _check_plain(scale)
        if self.is_active:
            y.copy_(_shrink(_rows(x), lora_a_stacked, self.token_slots))

    def add_expand(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        lora_b_stacked: _Stacks,
        output_slices: tuple[int, ...],
        offset_start: int = 0,
        add_inputs: bool = True,
        **kwargs: Any,
    ) -> None:
        _check_plain(add_inputs=add_inputs)
        if self.is_active:
            shrunk, b = x.transpose(0, 1).flatten(1), without_experts(lora_b_stacked)
            columns = y.view(-1, y.shape[-1]).narrow(1, offset_start, sum(output_slices))
            ops.lora_expand(columns, shrunk, b, self.token_slots[: len(columns)])

    def add_lora_embedding(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        lora_b_stacked: torch.Tensor,
        add_inputs: bool = True,
        **kwargs: Any,
    ) -> None:
        self.add_expand(y, x[None], [lora_b_stacked], (lora_b_stacked.shape[2],), 0, add_inputs)

    def apply_lora_full_linear(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        weight_stacked: torch.Tensor,
        bias_stacked: torch.Tensor,
        module_enabled: torch.Tensor,
    ) -> None:
        """Apply the adapters' own classification heads, each of which is like an A."""
        (own,) = _shrink(_rows(x), [weight_stacked], self.logit_slots)
        y.copy_(self.select_full_heads(y, own, bias_stacked, module_enabled))


def wrap_experts(build: Callable[..., None], wrapper: Any, runner: MoERunner) -> None:
    """Build vLLM's LoRA wrapper around a layer's experts, or refuse them."""
    are_quantised = type(runner.routed_experts.quant_method) is not TritonExpertsMethod
    config = get_current_vllm_config()
    if refusals := list(unsupported_with_adapted_experts(config, are_quantised=are_quantised)):
        raise RefusedError(refusals)
    wrap_without_a_modular_kernel(build, wrapper, runner)


def _add_whole_adapter(manager: LoRAModelManager, adapter: LoRAModel) -> bool:
    """Hand an adapter to vLLM, or refuse it if vLLM cannot apply all of it."""
    if lost := lost_parts(manager, adapter):
        more = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
        what = f"layers that have no slots of that name in vLLM's model: {lost[0]}{more}"
    elif misfit := next(parts_of_another_width(manager, adapter), None):
        what = f"a model of another width, as in {misfit}"
    elif has_half_of_stacked_experts(manager, adapter):
        what = "only one of the stacked experts' gate_up_proj and down_proj"
    else:
        return bool(type(manager).add_adapter(manager, adapter))
    raise UnsupportedError(
        f"vllm-triton-platform does not support an adapter for {what}. "
        "Check that it was trained on this model, or merge it into the weights."
    )


def correct_lora_layers(model: nn.Module) -> None:
    """Put right what would make vLLM apply an adapter wrongly, or leave a part of it out."""
    if (manager := vars(model).get("lora_manager")) is not None:
        manager.add_adapter = functools.partial(_add_whole_adapter, manager)
    modules = list(model.modules())
    wrappers = {
        each.base_layer: each for each in modules if isinstance(each, BaseLinearLayerWithLoRA)
    }
    for base, wrapper in wrappers.items():
        if isinstance(wrapper, ColumnParallelLinearWithLoRA) and wrapper.is_merged_col_linear:
            # It would shard B as two halves, though Qwen3-Next's merged layers have one part.
            wrapper.is_merged_col_linear = len(base.output_sizes) > 1
    # A layer may have several parents. So a router's wrapper misses the experts that call it.
    for parent in modules:
        for name, child in list(parent.named_children()):
            if wrappers.get(child, parent) is not parent:
                setattr(parent, name, wrappers[child])
