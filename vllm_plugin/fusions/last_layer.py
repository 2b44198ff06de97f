"""The last layer, whose MLP can leave out the tokens whose hidden states nobody reads."""

from dataclasses import replace

import torch

from vllm_plugin.fusions.blocks.gemma4 import MlpAndExperts, PerLayerEmbedding
from vllm_plugin.fusions.blocks.mlp import FusedMlp
from vllm_plugin.fusions.blocks.moe import FusedExperts
from vllm_plugin.fusions.layer import FusedLayer, LayerInputs

# Blocks that take each token by itself, and keep nothing of it
_BY_TOKEN = FusedMlp, FusedExperts, MlpAndExperts, PerLayerEmbedding


class LastLayer:
    """While `rows` is set, its result has only those rows, and NaN in the others."""

    def __init__(self, layer: FusedLayer) -> None:
        self.rows: torch.Tensor | None = None
        branches = enumerate(layer.branches, 1)
        mixing = max((at for at, each in branches if type(each.block) not in _BY_TOKEN), default=0)
        self._whole = layer
        self._mixing = replace(layer, branches=layer.branches[:mixing])
        self._by_token = replace(layer, branches=layer.branches[mixing:])

    def __call__(self, stream: torch.Tensor, inputs: LayerInputs) -> None:
        if (rows := self.rows) is None:
            self._whole(stream, inputs)
            return
        self._mixing(stream, inputs)
        kept, embedding = stream[rows], inputs.embedding
        embedding = None if embedding is None else embedding[rows]
        self._by_token(kept, inputs._replace(embedding=embedding))  # These read no positions.
        stream.fill_(torch.nan)[rows] = kept
