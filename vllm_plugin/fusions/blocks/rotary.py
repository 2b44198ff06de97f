"""A layer's rotary embedding as one fixed table, from vLLM's module or from Transformers'."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding

from vllm_plugin.fusions.parts import UnrecognisedError, unrecognised

# Transformers' model types that pair channels (2i, 2i + 1). Its modules do not say so.
_INTERLEAVED = ("ernie4_5", "glm", "glm4", "helium")


class Rotary(NamedTuple):
    table: Callable[[], torch.Tensor]  # [positions, rotary_dim], cosines first
    neox: bool
    axes: torch.Tensor | None = None  # for M-RoPE: the axis of positions that each pair takes


# Returns the rotary embedding that the model computes for a layer, or None if it computes none.
RotaryOfModel = Callable[[], Rotary | None]


def _axes(module: Any) -> torch.Tensor:
    """Read M-RoPE's sections, which either follow one another or take turns until they run out."""
    sections = module.mrope_section
    if not module.mrope_interleaved:
        axes = [axis for axis, pairs in enumerate(sections) for _ in range(pairs)]
    else:
        axes = [i % 3 if i // 3 < sections[i % 3] else 0 for i in range(sum(sections))]
    return torch.tensor(axes, dtype=torch.int32)


def own_rotary(module: Any) -> Rotary:
    """Read vLLM's module, whose table the worker may yet lengthen."""
    if type(module).forward_native is MRotaryEmbedding.forward_native and module.mrope_section:
        return Rotary(lambda: module.cos_sin_cache, module.is_neox_style, _axes(module))
    is_plain = isinstance(module, RotaryEmbedding)
    if not is_plain or type(module).forward_native is not RotaryEmbedding.forward_native:
        raise unrecognised(module)
    return Rotary(lambda: module.cos_sin_cache, module.is_neox_style)


class ModelRotary:
    """Transformers' rotary embedding, which the model computes at each step for all its layers."""

    def __init__(self, owner: nn.Module, positions: int) -> None:
        self._module: Any = dict(owner.named_children()).get("rotary_emb")
        self._positions = positions
        self._forward: Any = self._module and self._module.forward
        self._table = functools.cache(self._compute_table)

    def _compute_table(self, *layer_type: str) -> torch.Tensor:
        device = next(self._module.buffers()).device
        positions = torch.arange(self._positions, device=device)[None]
        cos, sin = self._forward(positions.float(), positions, *layer_type)
        pairs = cos.shape[-1] // 2  # Each frequency is there twice.
        return torch.cat([cos[0, :, :pairs], sin[0, :, :pairs]], 1)

    def of_layer(self, index: int) -> RotaryOfModel:
        return lambda: self._module and self._read(index)

    def _read(self, index: int) -> Rotary:
        if not {"rope_type", "config"} <= vars(self._module).keys():
            raise unrecognised(self._module)
        kind, config, layer_type = self._module.rope_type, self._module.config, []
        if isinstance(kind, dict):
            layer_type = [config.layer_types[index]]
            kind = kind[config.layer_types[index]]
        # vLLM has set those that follow the length to "default", wherever it makes no difference.
        if kind not in ("default", "linear", "llama3", "yarn"):
            raise UnrecognisedError(f"their {kind} rotary scaling")
        table = functools.partial(self._table, *layer_type)
        return Rotary(table, neox=config.model_type not in _INTERLEAVED)

    def idle_forwards(self) -> dict[nn.Module, Callable[..., Any]]:
        """Return a forward that spares the module's kernels, for when no layer reads its result."""
        return {} if self._module is None else {self._module: lambda *_, **__: (None, None)}
