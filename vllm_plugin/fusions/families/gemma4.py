"""Gemma 2's arrangement, with experts beside the MLP or per-layer embeddings, and a last scale."""

from vllm_plugin.fusions.blocks.attention import FusedAttention
from vllm_plugin.fusions.blocks.gemma4 import MlpAndExperts, PerLayerEmbedding
from vllm_plugin.fusions.blocks.mlp import FusedMlp
from vllm_plugin.fusions.blocks.norm import rms_norm
from vllm_plugin.fusions.blocks.rotary import RotaryOfModel
from vllm_plugin.fusions.layer import Block, Branch
from vllm_plugin.fusions.parts import Parts

_NORMS = "input", "post_attention", "pre_feedforward", "post_feedforward"


def matches(layer: Parts) -> bool:
    return layer.setting("layer_scalar", None) is not None


def fuse(layer: Parts, rotary: RotaryOfModel) -> list[Branch]:
    norms = [rms_norm(layer.take(f"{name}_layernorm")) for name in _NORMS]
    mlp: Block = MlpAndExperts(layer) if "experts" in layer.names else FusedMlp(layer.block("mlp"))
    branches = [
        Branch(norms[0], FusedAttention(layer.block("self_attn"), rotary), norms[1]),
        Branch(norms[2], mlp, norms[3]),
    ]
    if "per_layer_input_gate" in layer.names:
        norm = rms_norm(layer.take("post_per_layer_input_norm"))
        branches.append(Branch(None, PerLayerEmbedding(layer), norm))
    return [*branches[:-1], branches[-1]._replace(rescale=layer.take("layer_scalar"))]
