"""A norm before and after each block: Gemma 2, Gemma 3 and GLM-4."""

from vllm_plugin.fusions.blocks.attention import FusedAttention
from vllm_plugin.fusions.blocks.moe import feed_forward
from vllm_plugin.fusions.blocks.norm import rms_norm
from vllm_plugin.fusions.blocks.rotary import RotaryOfModel
from vllm_plugin.fusions.layer import Branch
from vllm_plugin.fusions.parts import Parts

# Each family's names for the norms, in the order in which they run
_GEMMA = "input", "post_attention", "pre_feedforward", "post_feedforward"
_GLM4 = "input", "post_self_attn", "post_attention", "post_mlp"


def _norm_names(layer: Parts) -> list[str]:
    names = _GLM4 if "post_mlp_layernorm" in layer.names else _GEMMA
    return [f"{name}_layernorm" for name in names]


def matches(layer: Parts) -> bool:
    is_gemma4 = layer.setting("layer_scalar", None) is not None
    return layer.names == {"self_attn", "mlp", *_norm_names(layer)} and not is_gemma4


def fuse(layer: Parts, rotary: RotaryOfModel) -> list[Branch]:
    norms = [rms_norm(layer.take(name)) for name in _norm_names(layer)]
    return [
        Branch(norms[0], FusedAttention(layer.block("self_attn"), rotary), norms[1]),
        Branch(norms[2], feed_forward(layer.block("mlp")), norms[3]),
    ]
