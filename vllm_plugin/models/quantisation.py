"""Which quantised checkpoints run on the decoder, and which of their layers it quantises.

A checkpoint lists its quantised layers by the names that vLLM's own model gives them.
"""

import functools
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata

_MIXTRAL, _GRANITE = "MixtralForCausalLM", "GraniteMoeForCausalLM"
_PLAIN_DTYPES = ("F16", "BF16", "F32")  # safetensors' names


def _is_stored_quantised(model_config: ModelConfig) -> bool:
    """Whether the checkpoint holds quantised tensors, rather than being quantised as it loads."""
    method = model_config.quantization
    has_settings = model_config.model_arch_config.quantization_config is not None
    return has_settings or (method is not None and not method.startswith("fp8"))


def decoder_takes_quantisation(model_config: ModelConfig) -> bool:
    """Whether the decoder can load this checkpoint's quantised layers, if it has any."""
    # The decoder renames all of GPTBigCode's layers, and splits its fused attention matrix.
    if "GPTBigCodeForCausalLM" not in model_config.architectures:
        return True
    flags = model_config.quantization_config
    return not _is_stored_quantised(model_config) and not (flags and flags.ignore)


@functools.lru_cache(maxsize=1)
def _plain_tensors(model: str, revision: str | None) -> frozenset[str]:
    """Returns the names of the checkpoint's unquantised tensors, from its files' headers."""
    headers = get_safetensors_params_metadata(model, revision=revision)
    return frozenset(name for name, entry in headers.items() if entry.get("dtype") in _PLAIN_DTYPES)


def _is_stored_plain(model_config: ModelConfig, name: str) -> bool:
    return name in _plain_tensors(model_config.model, model_config.revision)


def is_router_quantised(vllm_config: VllmConfig, router: Any) -> bool:
    """Whether the checkpoint stores this router quantised, which vLLM allows only Qwen3-MoE.

    Many checkpoints leave a plain router out of their lists, so the files have the last word.
    """
    model = vllm_config.model_config
    return (
        "Qwen3MoeForCausalLM" in model.architectures
        and _is_stored_quantised(model)
        and vllm_config.quant_config.scheme_of(router, router.prefix) is not None
        and not _is_stored_plain(model, f"{router.prefix}.weight")
    )


def experts_quantisation(vllm_config: VllmConfig, prefix: str) -> Any:
    """Returns the quantisation config for the experts of the decoder's block at `prefix`."""
    model, config = vllm_config.model_config, vllm_config.quant_config
    if config is None or not {_MIXTRAL, _GRANITE} & set(model.architectures):
        return config
    block = prefix.removesuffix("mlp") + "block_sparse_moe"
    if _MIXTRAL in model.architectures:
        return config.for_experts_named(f"{block}.experts", ("w1", "w3", "w2"))
    # Granite's stacks are no linear layers, so quantisers may pass over them without saying so.
    if _is_stored_quantised(model) and _is_stored_plain(model, f"{block}.input_linear.weight"):
        return None
    return config.for_experts_named(f"{block}.experts", ("gate_proj", "up_proj", "down_proj"))
