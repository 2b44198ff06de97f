"""The names of quantised layers and tensors, where vLLM's differ from a checkpoint's."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from vllm.config import ModelConfig, get_current_vllm_config
from vllm.model_executor.models.utils import WeightsMapper, extract_layer_index

from vllm_plugin.refusals.formats import refuse_quantisation

# vLLM reorders these layers' outputs as they load, and takes each tensor's rows for those.
_REORDERED = {
    "llama4_text": re.compile(r"(?!vision_model).*\.self_attn\.qkv_proj"),
    "bloom": re.compile(r".*\.query_key_value"),
}
_Weights = Iterable[tuple[str, torch.Tensor]]
_BLOCK = 128  # rows that share a scale
# vLLM renames the stacks themselves, but not what goes with them, such as `weight_scale`.
_GRANITE_STACKS = {
    "moe.input_linear.weight_": "moe.experts.gate_up_proj_",
    "moe.output_linear.weight_": "moe.experts.down_proj_",
    "moe.input_linear.input_scale": "moe.experts.0.gate_proj.input_scale",
    "moe.output_linear.input_scale": "moe.experts.0.down_proj.input_scale",
}


def check_reordered_rows(prefix: str, *, packs_outputs: bool) -> None:
    """Refuse a format whose outputs the model's loader would leave in the wrong order."""
    model = get_current_vllm_config().model_config
    layers = _REORDERED.get(model.hf_text_config.model_type) if model else None
    if packs_outputs and layers and layers.fullmatch(prefix):
        refuse_quantisation(
            f"AWQ, GPTQ's packing or zero points in {prefix}, whose outputs vLLM reorders",
            "Serve a checkpoint that has this layer unquantised or in another of those",
        )


def _teach_mistrals_scales(built: Any, *, in_blocks: bool) -> None:
    """vLLM reorders each head's rows in `weight` and `qscale_weight` alone, whatever they hold."""
    remap, config = built.maybe_remap_mistral, built.config
    heads = {"wq": config.num_attention_heads, "wk": config.num_key_value_heads}

    def remap_scales(name: str, tensor: torch.Tensor) -> Any:
        layer, _, kind = name.rpartition(".")
        count = heads.get(layer.rpartition(".")[2])
        if count and kind in ("qweight", "weight_packed"):
            refuse_quantisation(
                f"{name}, packed queries or keys in Mistral's own format",
                "Serve the checkpoint in Transformers' format",
            )
        if in_blocks and kind == "qscale_weight":
            name = f"{layer}.weight_scale_inv"
        elif count and kind == "weight_scale" and tensor.shape[:1] == (count * config.head_dim,):
            name = f"{layer}.qscale_weight"
        return remap(name, tensor)

    built.maybe_remap_mistral = remap_scales


def _teach_whole_matrix_tensors(built: Any) -> None:
    """Falcon's and BLOOM's loaders reorder each tensor of a matrix, even one without its rows."""
    load_weights = built.load_weights

    def with_rows(weights: _Weights) -> _Weights:
        parameters = dict(built.named_parameters())
        for name, tensor in weights:
            if "query_key_value" in name and tensor.numel() <= 2 and name in parameters:
                parameters[name].weight_loader(parameters[name], tensor)
            else:
                yield name, tensor

    built.load_weights = lambda weights: load_weights(with_rows(weights))


def teach_quantised_names(built: Any, model: ModelConfig) -> None:
    settings, name = model.model_arch_config.quantization_config or {}, type(built).__name__
    if name == "GraniteMoeForCausalLM" and settings:
        stacks = WeightsMapper(orig_to_new_substr=_GRANITE_STACKS)
        built.model.hf_to_vllm_mapper = stacks | built.model.hf_to_vllm_mapper
    if name in ("FalconForCausalLM", "BloomForCausalLM") and settings:
        _teach_whole_matrix_tensors(built.transformer)
    # A block's scale holds for any order of its rows, if no head crosses blocks.
    in_blocks = settings.get("weight_block_size") and _BLOCK % model.get_head_size() == 0
    for part in built.modules() if settings else ():  # A model with images holds one for text.
        if type(part).__name__ == "MistralForCausalLM":
            _teach_mistrals_scales(part, in_blocks=bool(in_blocks))


def modelopt_algorithm(config: Any, prefix: str) -> str | None:
    """Return the `quant_algo` that a mixed-precision checkpoint lists for one of vLLM's layers."""
    return config._resolve_quant_algo(prefix)


def _stored_parts(model: ModelConfig, prefix: str) -> dict[str, list[str]]:
    text = model.hf_text_config
    # vLLM names a Qwen3-MoE's dense parts only after the quantisation config has its copy.
    if prefix.endswith(".gate_up_proj") and model.hf_config.model_type == "qwen3_moe":
        return {"gate_up_proj": ["gate_proj", "up_proj"]}
    # Gemma 4's full attention may take its keys as values, and then no list has a v_proj.
    takes_keys = prefix.endswith(".self_attn.qkv_proj") and vars(text).get("attention_k_eq_v")
    if takes_keys and text.layer_types[extract_layer_index(prefix)] == "full_attention":
        return {"qkv_proj": ["q_proj", "k_proj"]}
    return {}


@contextlib.contextmanager
def listing_stored_parts(config: Any, prefix: str) -> Iterator[None]:
    """Inside the block, a quantisation config has this layer's parts as checkpoints store them."""
    model, usual = get_current_vllm_config().model_config, config.packed_modules_mapping
    config.packed_modules_mapping = usual | (_stored_parts(model, prefix) if model else {})
    try:
        yield
    finally:
        config.packed_modules_mapping = usual
