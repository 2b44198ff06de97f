"""Qwen3.5's linear attention, in vLLM's releases."""

from typing import Any

from vllm_plugin.compat.releases import is_older_than

_HAS_BETA_SCALE = not is_older_than("0.35.0")


def beta_scale(layer: Any) -> float:
    return layer.beta_scale if _HAS_BETA_SCALE else 1.0


def is_delta_net(module: Any) -> bool:
    """Tell our layer by its name, since vLLM's, which it extends, is slow to import."""
    return type(module).__name__ == "TritonGatedDeltaNet"
