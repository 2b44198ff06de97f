"""The multimodal models whose code around their language model has been read and tested.

Each only puts features into its embeddings, or adds them to its layers' results. Given the ids of
text tokens and no embeddings, it computes the same as with them.
"""

from vllm.config import ModelConfig

_KNOWN = (
    "Gemma3ForConditionalGeneration",
    "Gemma4ForConditionalGeneration",
    "Gemma4UnifiedForConditionalGeneration",
    "Qwen3VLForConditionalGeneration",
    "Qwen3VLMoeForConditionalGeneration",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForConditionalGeneration",
)


def has_unknown_modalities(model: ModelConfig) -> bool:
    is_known = model.architecture in _KNOWN and not model.using_transformers_backend()
    return model.is_multimodal_model and not is_known


def position_axes(model: ModelConfig) -> int:
    """Return the number of axes of M-RoPE's positions, or 0 for plain ones."""
    return int(model.mrope_num_dims) if model.uses_mrope else 0
