"""An estimate, from the config, of what a model's layers read in a step and compute for a token.

Pacing and the graphs' sizes need it before there is a model. It counts attention's projections and
gated MLPs.
"""

from vllm.config import ModelConfig

from vllm_plugin.pacing import Weights

_MXFP4_BYTES = 17 / 32  # for each weight, with its share of a scale


def _has_8_bit_matmuls(model: ModelConfig) -> bool:
    settings = model.model_arch_config.quantization_config or {}
    if model.quantization == "compressed-tensors":
        groups = (settings.get("config_groups") or {}).values()
        inputs = [group.get("input_activations") or {} for group in groups]
        return {(each.get("num_bits"), each.get("group_size") == 32) for each in inputs} == {
            (8, False)  # MXFP8, in groups of 32, is dequantised.
        }
    return str(model.quantization).startswith("fp8")


def estimate_weights(model: ModelConfig, ranks: int) -> Weights | None:
    """Return None where the estimate does not hold, as for linear layers that are dequantised.

    Those have little to read, and their fastest kernel needs 1,024 rows.
    """
    sizes, settings = model.model_arch_config, vars(model.hf_text_config)
    width = settings.get("moe_intermediate_size") if sizes.num_experts else None
    width = width or settings.get("intermediate_size")
    if not isinstance(width, int) or (sizes.num_experts and not sizes.num_experts_per_token):
        return None
    if model.quantization is None:
        attention_bytes, mlp_bytes, speedup = 2.0, 2.0, 1
    elif _has_8_bit_matmuls(model):
        attention_bytes, mlp_bytes, speedup = 1.0, 1.0, 2
    elif sizes.model_type == "gpt_oss":
        attention_bytes, mlp_bytes, speedup = 2.0, _MXFP4_BYTES, 1
    else:
        return None
    heads = sizes.total_num_attention_heads + sizes.total_num_kv_heads
    attention, mlp = 2 * heads * sizes.head_size, 3 * width
    stored = attention * attention_bytes + max(sizes.num_experts, 1) * mlp * mlp_bytes
    used = attention + (sizes.num_experts_per_token if sizes.num_experts else 1) * mlp
    scale = sizes.total_num_hidden_layers * sizes.hidden_size / ranks
    return Weights(stored * scale, 2 * used * scale / speedup) if scale else None
