"""Layers that stay unquantised though a checkpoint's settings do not list them as such."""

import functools
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.transformers_utils.config import get_safetensors_params_metadata

_PLAIN_DTYPES = ("F16", "BF16", "F32")  # safetensors' names


@functools.lru_cache(maxsize=1)
def _plain_tensors(model: str, revision: str | None) -> frozenset[str]:
    """Return the names of the checkpoint's unquantised tensors, from its files' headers."""
    headers = get_safetensors_params_metadata(model, revision=revision)
    return frozenset(name for name, entry in headers.items() if entry.get("dtype") in _PLAIN_DTYPES)


def is_stored_plain(name: str) -> bool:
    """Tell whether the checkpoint has an unquantised tensor of this name."""
    model = get_current_vllm_config().model_config
    return model is not None and name in _plain_tensors(model.model, model.revision)


def stays_plain(layer: Any, prefix: str, *, is_online: bool) -> bool:
    """Tell by the files, for a router or Granite's stacked experts.

    Transformers holds neither in a linear layer, so quantisers may pass over them without a word.
    """
    if isinstance(layer, GateLinear):
        stored = f"{prefix}.weight"
    elif isinstance(layer, RoutedExperts) and prefix.endswith(".block_sparse_moe.experts"):
        stored = prefix.removesuffix("experts") + "input_linear.weight"
    else:
        return False
    if is_online:
        return isinstance(layer, GateLinear)
    return is_stored_plain(stored)
