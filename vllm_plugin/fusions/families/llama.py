"""A norm before each block: Llama, Qwen, Phi-3, Granite, DeepSeek, gpt-oss and the like."""

import torch

from vllm_plugin.fusions.blocks.attention import FusedAttention
from vllm_plugin.fusions.blocks.mla import FusedMLA
from vllm_plugin.fusions.blocks.moe import feed_forward
from vllm_plugin.fusions.blocks.norm import any_norm
from vllm_plugin.fusions.blocks.rotary import RotaryOfModel
from vllm_plugin.fusions.layer import Branch
from vllm_plugin.fusions.parts import Parts, UnrecognisedError

_NORMS = {"input_layernorm", "post_attention_layernorm"}
_BLOCKS = {"self_attn", "mlp"}, {"self_attn", "block_sparse_moe"}, {"attn", "mlp"}


def matches(layer: Parts) -> bool:
    return any(layer.names == _NORMS | blocks for blocks in _BLOCKS)


def fuse(layer: Parts, rotary: RotaryOfModel) -> list[Branch]:
    scale = layer.setting("residual_multiplier", 1.0)
    first = any_norm(layer.take("input_layernorm"))
    second = any_norm(layer.take("post_attention_layernorm"))
    if layer.setting("routed_scaling_factor", 1.0) != 1 and first.weight.dtype == torch.float16:
        # DeepSeek's layers then divide the residual by it, to keep that within float16's range.
        raise UnrecognisedError("routed_scaling_factor in float16")
    parts = layer.block("self_attn", "attn")
    attention = FusedMLA(parts) if "mla_attn" in parts.names else FusedAttention(parts, rotary)
    mlp = feed_forward(layer.block("mlp", "block_sparse_moe"), scale)
    return [Branch(first, attention, scale=scale), Branch(second, mlp, scale=scale)]
