"""A step outside the engine, on KV caches of its own: for checking layers and for precompiling."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, MLAAttention

from vllm_plugin.compat.config import FP8_CACHES
from vllm_plugin.compat.kv_transfer import connector_of
from vllm_plugin.ops.shapes import FP8


def attention_layers(module: nn.Module) -> list[Any]:
    return [each for each in module.modules() if type(each) in (Attention, MLAAttention)]


def _cache(layer: Any, config: VllmConfig, device: torch.device, is_exact: bool) -> torch.Tensor:
    """Make two blocks in the engine's layout. Connectors ask for each head's keys together."""
    is_fp8 = layer.kv_cache_dtype in FP8_CACHES and not is_exact
    options: dict[str, Any] = {"dtype": FP8 if is_fp8 else config.model_config.dtype}
    blocks = 2, config.cache_config.block_size
    if isinstance(layer, MLAAttention):
        return torch.zeros(*blocks, layer.head_size, device=device, **options)
    heads = layer.num_kv_heads, layer.head_size + layer.head_size_v
    cache = torch.zeros(*blocks, *heads, device=device, **options).transpose(1, 2)
    return cache.contiguous() if connector_of(config) else cache


@contextlib.contextmanager
def scratch_step(
    layers: Sequence[Any],
    config: VllmConfig,
    slots: torch.Tensor,
    metadata: Any = None,
    *,
    is_exact: bool = False,
) -> Iterator[None]:
    """Let these attention layers run on empty caches, which if `is_exact` are never FP8."""
    names = [layer.layer_name for layer in layers]
    replicas = torch.full([config.parallel_config.data_parallel_size], len(slots), device="cpu")
    with contextlib.ExitStack() as stack:
        for layer in layers:
            cache = _cache(layer, config, slots.device, is_exact)
            stack.enter_context(mock.patch.object(layer, "kv_cache", cache))
        context = set_forward_context(
            metadata and dict.fromkeys(names, metadata),
            config,
            num_tokens=len(slots),
            num_tokens_across_dp=replicas,
            slot_mapping=dict.fromkeys(names, slots),
        )
        with context:
            yield
