"""Every op's float64 reference, from its folder. They check the kernels, and serve nothing."""

from vllm_plugin.ops.activation.reference import gate_and_mul, gelu, gelu_and_mul, silu_and_mul
from vllm_plugin.ops.attention.reference import paged_attention
from vllm_plugin.ops.linear_attention.reference import gated_delta_net
from vllm_plugin.ops.lora.reference import add_lora, experts_with_adapters, lora_linear
from vllm_plugin.ops.matmul.reference import linear
from vllm_plugin.ops.moe.reference import fused_experts, route_experts
from vllm_plugin.ops.norm.reference import layer_norm, rms_norm
from vllm_plugin.ops.rotary.reference import rotate
from vllm_plugin.ops.sampling.reference import filtered_probabilities, gumbel_noise, sample

__all__ = [
    "add_lora",
    "experts_with_adapters",
    "filtered_probabilities",
    "fused_experts",
    "gate_and_mul",
    "gated_delta_net",
    "gelu",
    "gelu_and_mul",
    "gumbel_noise",
    "layer_norm",
    "linear",
    "lora_linear",
    "paged_attention",
    "rms_norm",
    "rotate",
    "route_experts",
    "sample",
    "silu_and_mul",
]
