"""A LayerNorm before each block, under GPT-2's names, which GPTBigCode has too."""

from vllm_plugin.fusions.blocks.attention import FusedAttention
from vllm_plugin.fusions.blocks.moe import feed_forward
from vllm_plugin.fusions.blocks.norm import any_norm
from vllm_plugin.fusions.blocks.rotary import RotaryOfModel
from vllm_plugin.fusions.layer import Branch
from vllm_plugin.fusions.parts import Parts


def matches(layer: Parts) -> bool:
    return layer.names == {"ln_1", "attn", "ln_2", "mlp"}


def fuse(layer: Parts, rotary: RotaryOfModel) -> list[Branch]:
    parts = layer.block("attn")
    attention = FusedAttention(parts, rotary, by_head=not parts.setting("multi_query", True))
    return [
        Branch(any_norm(layer.take("ln_1")), attention),
        Branch(any_norm(layer.take("ln_2")), feed_forward(layer.block("mlp"))),
    ]
