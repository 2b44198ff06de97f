"""Models on Transformers' code whose layers vLLM shards otherwise than their forward expects.

vLLM decides that as it builds the model, so no config tells. The first step would fail.
"""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn
from vllm.config import ModelConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    ReplicatedLinear,
)

from vllm_plugin.errors import RefusedError


def _needs_a_cut_output_whole(children: list[Any]) -> bool:
    """vLLM merges and shards any projections of one input, whichever layer reads their outputs."""
    cut = {
        size
        for child in children
        if isinstance(child, MergedColumnParallelLinear) and child.tp_size > 1
        for size in child.output_sizes
        if size != child.input_size
    }
    readers = (each for each in children if type(each) in (ReplicatedLinear, ColumnParallelLinear))
    return any(reader.input_size in cut for reader in readers)


def _faults(module: nn.Module) -> Iterator[str]:
    children = list(module.children())
    if _needs_a_cut_output_whole(children):
        yield "where vLLM shards an output that the next projection needs whole"
    if not any(isinstance(child, Attention) for child in children):
        return
    if not any(isinstance(each, ColumnParallelLinear) for each in module.modules()):
        yield "whose heads vLLM cannot shard"
    elif hasattr(module, "qkv_proj"):
        forward = inspect.unwrap(module.forward)
        if "num_heads" in forward.__code__.co_names:
            yield "whose forward counts the heads of all ranks"


def refuse_wrong_sharding(built: nn.Module, model: ModelConfig) -> None:
    if get_tp_group().world_size == 1 or not model.using_transformers_backend():
        return
    for module in built.modules():
        for fault in _faults(module):
            what = f"--tensor-parallel-size with Transformers' {type(module).__name__}, {fault}"
            raise RefusedError([(what, "Pass --pipeline-parallel-size or --data-parallel-size")])
