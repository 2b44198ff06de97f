"""One decoder, fused across layers, and short descriptions of the families that run on it."""

import contextlib
from collections.abc import Iterator

from vllm import ModelRegistry
from vllm.config import ModelConfig

from vllm_plugin.log import logger
from vllm_plugin.models.coverage import describe, obstacles
from vllm_plugin.models.fallback import spell_out_defaults

ARCHITECTURE = "TritonDecoderForCausalLM"


def register_decoder() -> None:
    # Under its own name: multimodal models build their language part by the family's name, and
    # reach into it.
    ModelRegistry.register_model(ARCHITECTURE, f"vllm_plugin.models.causal_lm:{ARCHITECTURE}")


@contextlib.contextmanager
def preferring_decoder(model_config: ModelConfig) -> Iterator[None]:
    """While this is open, vLLM's loader builds our decoder if a description covers the model."""
    hf_config = model_config.hf_config
    architectures = hf_config.architectures
    if describe(model_config) is not None:
        hf_config.architectures = [ARCHITECTURE, *architectures]
    elif reasons := ", ".join(obstacles(model_config)):
        logger.info_once("The model runs on vLLM's slower implementation, because of %s", reasons)
        spell_out_defaults(model_config)
    try:
        yield
    finally:
        hf_config.architectures = architectures
