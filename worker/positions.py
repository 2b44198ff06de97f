"""Every position that the server admits has a row in the model's tables."""

import copy
import math
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase
from vllm.model_executor.layers.rotary_embedding.phi3_long_rope_scaled_rope import (
    Phi3LongRoPEScaledRotaryEmbedding,
)
from vllm.model_executor.models.interfaces import supports_multimodal

from vllm_plugin.errors import RefusedError

_LEARNED_TABLES = ("embed_positions", "position_embeddings", "wpe")


def lengthen_table(rope: Any, positions: int) -> bool:
    """Add rows to a rotary table, at its own frequencies. Return whether it then has enough."""
    table = rope.cos_sin_cache
    if len(table) >= positions:
        return True
    longer = copy.copy(rope)
    longer._compute_inv_freq = rope._compute_inv_freq  # YaRN's depend on the original length.
    longer.max_position_embeddings *= math.ceil(positions / len(table)) + 1
    with table.device:
        rows = longer._compute_cos_sin_cache()[:positions].to(table.dtype, copy=True)
    if len(rows) < positions or not torch.equal(rows[: len(table)], table):
        return False
    rope.cos_sin_cache = rows
    return True


def _positions_short_of(positions: int, name: str, module: nn.Module) -> int | None:
    """Return how many positions a module has, if those are too few and cannot be added to."""
    rows = positions
    if isinstance(module, RotaryEmbeddingBase) and "cos_sin_cache" in module._buffers:
        rows = positions if lengthen_table(module, positions) else len(module.cos_sin_cache)
    elif isinstance(module, (RotaryEmbeddingBase, Phi3LongRoPEScaledRotaryEmbedding)):
        rows = module.max_position_embeddings
    elif name.endswith(_LEARNED_TABLES) and "num_embeddings" in vars(module):
        rows = vars(module)["num_embeddings"] - vars(module).get("offset", 0)  # as OPT has
    elif (table := module._buffers.get("embed_positions")) is not None:  # GPT-J's rotary table
        rows = len(table)
    return rows if rows < positions else None


def cover_positions(model: Any, positions: int, *, is_drafter: bool) -> None:
    """Lengthen the language model's rotary tables, and refuse a length that others do not reach.

    vLLM has lowered `positions` to a drafter's own length.
    """
    if supports_multimodal(model) and not is_drafter:
        model = model.get_language_model()
    for name, module in model.named_modules():
        if (rows := _positions_short_of(positions, name, module)) and not is_drafter:
            what = f"--max-model-len {positions} with {name}, which has {rows} positions"
            raise RefusedError([(what, f"Pass --max-model-len {rows}")])
