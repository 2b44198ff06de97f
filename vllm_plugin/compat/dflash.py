"""DFlash's drafter, whose keys for the context call compiled ops rather than its own layers."""

from typing import Any

import torch
from vllm.config import SpeculativeConfig

ARCHITECTURE = "DFlashDraftModel"


def kinds_of_attention(speculation: SpeculativeConfig) -> set[tuple[bool, bool]]:
    """Return, for the drafter's layers, whether each has a sliding window and is causal."""
    from vllm.model_executor.models.qwen3_dflash import _resolve_layer_attention

    config = speculation.draft_model_config.hf_config
    layers = (_resolve_layer_attention(config, index) for index in range(config.num_hidden_layers))
    return {(window is not None, causal) for window, causal in layers}


def use_own_layers(drafter: Any) -> None:
    """Have the drafter's norms and rotary embedding do that. The keys are [layers, tokens, ...]."""
    model = drafter.model
    attentions = [layer.self_attn for layer in model.layers]

    def normalise_keys(keys: torch.Tensor) -> torch.Tensor:
        return torch.stack([each.k_norm(k) for each, k in zip(attentions, keys, strict=True)])

    def rotate_keys(keys: torch.Tensor, positions: torch.Tensor) -> None:
        rows = keys.flatten(0, 1).flatten(1)
        rows.copy_(attentions[0].rotary_emb(positions.repeat(len(keys)), rows)[0])

    if hasattr(model, "context_kv_modules"):  # A prefill instance frees all other weights.
        listed = model.context_kv_modules
        model.context_kv_modules = lambda: [*listed(), *(each.k_norm for each in attentions)]
    model._normalize_context_states = model.hidden_norm.forward
    model._normalize_context_k = normalise_keys
    model._apply_context_rope = rotate_keys
