"""Engine features that the plugin cannot serve."""

from collections.abc import Iterator

import torch
from vllm.config import VllmConfig

_DRAFTERS = ("ngram", "ngram_gpu", "eagle3", "mtp")


def unsupported_in_lora(config: VllmConfig) -> Iterator[tuple[str, str]]:
    model = config.model_config
    if config.lora_config is None:
        return
    if model.is_moe or model.use_mla:
        yield "--enable-lora on a model with experts or MLA", "Merge the adapter into the weights"
    if model.dtype == torch.float32:
        yield "--enable-lora in float32", "Pass --dtype bfloat16 or float16"


def unsupported_in_speculation(config: VllmConfig) -> Iterator[tuple[str, str]]:
    if (speculation := config.speculative_config) and speculation.method not in _DRAFTERS:
        yield f"speculation by {speculation.method}", f"Pass one of {', '.join(_DRAFTERS)}"
