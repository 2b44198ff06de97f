"""A norm after each block, and none before: OLMo 2 and OLMo 3."""

from vllm_plugin.fusions.blocks.attention import FusedAttention
from vllm_plugin.fusions.blocks.moe import feed_forward
from vllm_plugin.fusions.blocks.norm import rms_norm
from vllm_plugin.fusions.blocks.rotary import RotaryOfModel
from vllm_plugin.fusions.layer import Branch
from vllm_plugin.fusions.parts import Parts

_NORMS = "post_attention_layernorm", "post_feedforward_layernorm"


def matches(layer: Parts) -> bool:
    return layer.names == {"self_attn", "mlp", *_NORMS}


def fuse(layer: Parts, rotary: RotaryOfModel) -> list[Branch]:
    first, second = (rms_norm(layer.take(name)) for name in _NORMS)
    return [
        Branch(None, FusedAttention(layer.block("self_attn"), rotary), first),
        Branch(None, feed_forward(layer.block("mlp")), second),
    ]
