"""A fused layer: branches that each read the residual and add to it in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import nn

from vllm_plugin.fusions.blocks.linear import NextNorm, Residual
from vllm_plugin.fusions.blocks.norm import Norm


class LayerInputs(NamedTuple):
    """What a layer is given beside the residual."""

    positions: torch.Tensor  # [tokens], or for M-RoPE [axes, tokens]
    embedding: torch.Tensor | None = None  # [tokens, size], Gemma 4's for this layer


class Block(Protocol):
    """Attention or an MLP."""

    def __call__(self, norm: Norm | None, residual: Residual, inputs: LayerInputs) -> None:
        """Add the block's result for the normalised residual to that residual."""


class Branch(NamedTuple):
    """residual = rescale * (residual + scale * norm_after(block(norm_before(residual))))"""

    norm_before: Norm | None
    block: Block
    norm_after: Norm | None = None
    scale: float = 1.0
    rescale: torch.Tensor | None = None  # of one element; only with `norm_after` and no `scale`


@dataclass(frozen=True)
class FusedLayer:
    module: nn.Module  # vLLM's layer
    blocks: Sequence[nn.Module]  # it, and the modules within it whose forward is replaced too
    branches: Sequence[Branch]

    def __call__(self, stream: torch.Tensor, inputs: LayerInputs) -> None:
        norms = [*(NextNorm(branch.norm_before) for branch in self.branches), NextNorm(None)]
        for index, (_, block, norm_after, scale, rescale) in enumerate(self.branches):
            residual = Residual(stream, norm_after, scale, rescale, norms[index + 1])
            block(norms[index].norm, residual, inputs)
