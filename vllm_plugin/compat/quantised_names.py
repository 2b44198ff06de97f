"""The names of quantised layers and tensors, where vLLM's differ from a checkpoint's."""

from typing import Any

import torch
from vllm.config import ModelConfig, get_current_vllm_config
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


def modelopt_algorithm(config: Any, prefix: str) -> str | None:
    """Return the `quant_algo` that a mixed-precision checkpoint lists for one of vLLM's layers."""
    return config._resolve_quant_algo(prefix)


def list_gate_and_up(config: Any) -> None:
    """Name the parts of a Qwen3-MoE's dense MLP, which vLLM does after the config has its copy."""
    model = get_current_vllm_config().model_config
    if model is not None and model.hf_config.model_type == "qwen3_moe":
        parts = {"gate_up_proj": ["gate_proj", "up_proj"]}
        config.packed_modules_mapping = parts | config.packed_modules_mapping
