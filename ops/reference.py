"""Every op on plain torch: its formula, to check a kernel, and the op itself, to stand in for one.

A folder's `reference.py` has the formulas, which change no argument and return float64. Its
`torch_ops.py` puts them behind the ops' signatures, with the ops' rounding and writes in place.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from vllm_plugin.ops.activation import torch_ops as activation
from vllm_plugin.ops.activation.reference import gate_and_mul, gelu, gelu_and_mul, silu_and_mul
from vllm_plugin.ops.attention import torch_ops as attention
from vllm_plugin.ops.attention.reference import paged_attention
from vllm_plugin.ops.collectives import torch_ops as collectives
from vllm_plugin.ops.linear_attention import torch_ops as linear_attention
from vllm_plugin.ops.linear_attention.reference import gated_delta_net
from vllm_plugin.ops.lora import torch_ops as lora
from vllm_plugin.ops.lora.reference import add_lora, lora_linear
from vllm_plugin.ops.matmul import torch_ops as matmul
from vllm_plugin.ops.matmul.reference import linear
from vllm_plugin.ops.moe import torch_ops as moe
from vllm_plugin.ops.moe.reference import fused_experts, route_experts
from vllm_plugin.ops.norm import torch_ops as norm
from vllm_plugin.ops.norm.reference import layer_norm, rms_norm
from vllm_plugin.ops.precision import in_fp32
from vllm_plugin.ops.rotary import torch_ops as rotary
from vllm_plugin.ops.rotary.reference import rotate
from vllm_plugin.ops.sampling import torch_ops as sampling
from vllm_plugin.ops.sampling.reference import (
    filtered_probabilities,
    gumbel_noise,
    log_probabilities,
    sample,
)
from vllm_plugin.ops.step import torch_ops as step

# An op comes after those that its kernel may be built on.
_IN_ORDER: tuple[Callable[..., Any], ...] = (
    norm.rms_norm, norm.add_rms_norm, norm.rms_norm_into, norm.layer_norm,
    collectives.all_reduce_add_norm,
    activation.gelu, activation.silu_and_mul, activation.gelu_and_mul, activation.gate_and_mul,
    attention.write_kv_cache,
    rotary.rotary_embedding, rotary.norm_rotate_and_cache, rotary.write_latent_cache,
    matmul.quantise_activations, matmul.quantise_latent_values,
    matmul.linear, matmul.gated_linear, matmul.quantised_linear, matmul.fp8_linear,
    lora.lora_shrink, lora.lora_expand, lora.add_lora, lora.lora_linear,
    route_experts, moe.fused_experts, moe.quantised_experts, moe.fp8_experts,
    attention.plan_attention, attention.paged_attention,
    linear_attention.plan_delta_net, linear_attention.gated_delta_net,
    sampling.apply_rules, sampling.sample, log_probabilities, sampling.accept_drafts,
    step.gather_block_tables, step.gather_rows, step.scatter_rows,
    step.begin_decode, step.end_decode, step.append_draft, step.copy_ranges,
)  # fmt: skip

# Every replaceable op by name. These compute in float64, which many devices lack.
FLOAT64_OPS: Mapping[str, Callable[..., Any]] = MappingProxyType(
    {op.__name__: op for op in _IN_ORDER}
)
# The same in fp32, for a runtime's `kernels`. They wait for the device, so no graph can hold them.
TORCH_OPS: Mapping[str, Callable[..., Any]] = MappingProxyType(
    {name: in_fp32(op) for name, op in FLOAT64_OPS.items()}
)

__all__ = [
    "FLOAT64_OPS",
    "TORCH_OPS",
    "add_lora",
    "filtered_probabilities",
    "fused_experts",
    "gate_and_mul",
    "gated_delta_net",
    "gelu",
    "gelu_and_mul",
    "gumbel_noise",
    "layer_norm",
    "linear",
    "log_probabilities",
    "lora_linear",
    "paged_attention",
    "rms_norm",
    "rotate",
    "route_experts",
    "sample",
    "silu_and_mul",
]
