"""Llama's arrangement around a gated delta net: three layers in four of Qwen3.5 and Qwen3-Next."""

from vllm_plugin.fusions.blocks.delta_net import FusedDeltaNet
from vllm_plugin.fusions.blocks.moe import feed_forward
from vllm_plugin.fusions.blocks.norm import rms_norm
from vllm_plugin.fusions.blocks.rotary import RotaryOfModel
from vllm_plugin.fusions.layer import Branch
from vllm_plugin.fusions.parts import Parts


def matches(layer: Parts) -> bool:
    return layer.names == {"input_layernorm", "linear_attn", "post_attention_layernorm", "mlp"}


def fuse(layer: Parts, rotary: RotaryOfModel) -> list[Branch]:
    return [
        Branch(rms_norm(layer.take("input_layernorm")), FusedDeltaNet(layer.take("linear_attn"))),
        Branch(rms_norm(layer.take("post_attention_layernorm")), feed_forward(layer.block("mlp"))),
    ]
