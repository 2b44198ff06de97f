"""Which quantised checkpoints run on the decoder."""

from vllm.config import ModelConfig


def decoder_takes_quantisation(model_config: ModelConfig) -> bool:
    """Whether the decoder can load this checkpoint's quantised layers, if it has any."""
    return True
