"""Quantised formats that the plugin cannot serve."""

from collections.abc import Iterator
from typing import NoReturn

from vllm import envs
from vllm.config import VllmConfig

from vllm_plugin.errors import USE_STOCK, UnsupportedError
from vllm_plugin.models.coverage import describe

# vLLM's names, once it has read the checkpoint
METHODS = (
    *("fp8", "compressed-tensors", "auto_awq", "auto_gptq", "gpt_oss_mxfp4"),
    *("fp8_per_tensor", "fp8_per_channel", "fp8_per_block"),
)
_WHAT_WORKS = (
    "These work: FP8 by tensor, by channel or in blocks of 128x128 (fp8 and compressed-tensors "
    "checkpoints, or --quantization fp8_per_tensor, fp8_per_channel or fp8_per_block); INT4 by "
    "channel or in groups of 32, 64 or 128 (AWQ, symmetric GPTQ without desc_act, and "
    "compressed-tensors); and gpt-oss's MXFP4"
)


def refuse_quantisation(what: str, way_out: str | None = None) -> NoReturn:
    raise UnsupportedError(
        f"vllm-triton-platform does not support {what}. {_WHAT_WORKS}. "
        f"{way_out or 'Serve one of those'}, or {USE_STOCK}."
    )


def unsupported_in_quantisation(config: VllmConfig) -> Iterator[tuple[str, str]]:
    model, speculation = config.model_config, config.speculative_config
    if model.quantization and envs.VLLM_BATCH_INVARIANT:
        yield "VLLM_BATCH_INVARIANT=1 with quantised weights", "Unset it"
    is_stored = model.model_arch_config.quantization_config is not None
    draft = speculation.draft_model_config if speculation else None
    if draft is not None and draft is not model and draft.quantization and not is_stored:
        yield "a quantised drafter for an unquantised checkpoint", "Serve a quantised checkpoint"
    if is_stored and (family := describe(model)) and not family.gated:  # it names other modules
        yield f"its own {model.architecture} when quantised", "Pass --model-impl transformers"
