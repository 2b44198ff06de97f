"""A fused layer: branches that each read the residual and add to it in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import nn

from vllm_plugin.fusions.blocks.linear import Residual
from vllm_plugin.fusions.blocks.norm import Norm


class Block(Protocol):
    """Attention or an MLP."""

    def __call__(self, norm: Norm | None, residual: Residual, positions: torch.Tensor) -> None:
        """Add the block's result for the normalised residual to that residual."""


class Branch(NamedTuple):
    """residual += scale * norm_after(block(norm_before(residual)))"""

    norm_before: Norm | None
    block: Block
    norm_after: Norm | None = None
    scale: float = 1.0


@dataclass(frozen=True)
class FusedLayer:
    module: nn.Module  # vLLM's layer
    blocks: Sequence[nn.Module]  # it, and the modules within it whose forward is replaced too
    branches: Sequence[Branch]

    def __call__(self, stream: torch.Tensor, positions: torch.Tensor) -> None:
        for norm_before, block, norm_after, scale in self.branches:
            block(norm_before, Residual(stream, norm_after, scale), positions)
