"""Quantised tensors whose names the loaders of vLLM's models do not know."""

from typing import Any

import torch
from vllm.config import ModelConfig
from vllm.model_executor.models.utils import WeightsMapper

_BLOCK = 128  # rows that share a scale
# vLLM renames the stacks themselves, but not what goes with them, such as `weight_scale`.
_GRANITE_STACKS = {
    "moe.input_linear.weight_": "moe.experts.gate_up_proj_",
    "moe.output_linear.weight_": "moe.experts.down_proj_",
    "moe.input_linear.input_scale": "moe.experts.0.gate_proj.input_scale",
    "moe.output_linear.input_scale": "moe.experts.0.down_proj.input_scale",
}


def _keep_mistrals_block_scales(built: Any) -> None:
    """vLLM reorders each head's rows, and would reorder block scales as if they were rows'."""
    remap = built.maybe_remap_mistral

    def remap_blocks(name: str, tensor: torch.Tensor) -> Any:
        return remap(name.replace(".qscale_weight", ".weight_scale_inv"), tensor)

    built.maybe_remap_mistral = remap_blocks


def teach_quantised_names(built: Any, model: ModelConfig) -> None:
    settings, name = model.model_arch_config.quantization_config or {}, type(built).__name__
    if name == "GraniteMoeForCausalLM" and settings:
        stacks = WeightsMapper(orig_to_new_substr=_GRANITE_STACKS)
        built.model.hf_to_vllm_mapper = stacks | built.model.hf_to_vllm_mapper
    # A block's scale holds for any order of its rows, if no head crosses blocks.
    in_blocks = settings.get("weight_block_size") and _BLOCK % model.get_head_size() == 0
    if name == "MistralForCausalLM" and in_blocks:
        _keep_mistrals_block_scales(built)
