"""The kernels. They need torch and Triton, and never import vLLM; see docs/kernels.md."""

from vllm_plugin.ops import interpreter
from vllm_plugin.ops.activation.kernels import gate_and_mul, gelu, gelu_and_mul, silu_and_mul
from vllm_plugin.ops.attention.cache import write_kv_cache
from vllm_plugin.ops.attention.paged import paged_attention
from vllm_plugin.ops.attention.plan import AttentionPlan, AttentionWorkspace, plan_attention
from vllm_plugin.ops.collectives.all_reduce import all_reduce_add_norm
from vllm_plugin.ops.linear_attention.delta_net import gated_delta_net
from vllm_plugin.ops.linear_attention.layer import DeltaNetShape, DeltaNetWeights
from vllm_plugin.ops.linear_attention.plan import DeltaNetPlan, DeltaNetWorkspace, plan_delta_net
from vllm_plugin.ops.lora.adapters import Adapters
from vllm_plugin.ops.lora.halves import lora_expand, lora_shrink
from vllm_plugin.ops.lora.linear import add_lora, lora_linear
from vllm_plugin.ops.matmul.activation_quant import QuantisedActivations, quantise_activations
from vllm_plugin.ops.matmul.gated_input import gated_linear
from vllm_plugin.ops.matmul.linear import fp8_linear, linear, quantised_linear
from vllm_plugin.ops.matmul.mla_values import quantise_latent_values
from vllm_plugin.ops.moe.fused import fused_experts
from vllm_plugin.ops.moe.quantised import fp8_experts, quantised_experts
from vllm_plugin.ops.moe.routing import route_experts
from vllm_plugin.ops.norm.kernels import add_rms_norm, layer_norm, rms_norm, rms_norm_into
from vllm_plugin.ops.rotary.kernels import norm_rotate_and_cache, rotary_embedding
from vllm_plugin.ops.rotary.mla import write_latent_cache
from vllm_plugin.ops.sampling.drafts import accept_drafts
from vllm_plugin.ops.sampling.logprobs import log_probabilities
from vllm_plugin.ops.sampling.rules import apply_rules
from vllm_plugin.ops.sampling.sample import sample
from vllm_plugin.ops.shapes import AttentionShape
from vllm_plugin.ops.step.block_tables import gather_block_tables
from vllm_plugin.ops.step.decode_state import begin_decode, end_decode
from vllm_plugin.ops.step.drafting import append_draft
from vllm_plugin.ops.step.range_copy import copy_ranges
from vllm_plugin.ops.step.rows import gather_rows, scatter_rows

__all__ = [
    "Adapters",
    "AttentionPlan",
    "AttentionShape",
    "AttentionWorkspace",
    "DeltaNetPlan",
    "DeltaNetShape",
    "DeltaNetWeights",
    "DeltaNetWorkspace",
    "QuantisedActivations",
    "accept_drafts",
    "add_lora",
    "add_rms_norm",
    "all_reduce_add_norm",
    "append_draft",
    "apply_rules",
    "begin_decode",
    "copy_ranges",
    "end_decode",
    "fp8_experts",
    "fp8_linear",
    "fused_experts",
    "gate_and_mul",
    "gated_delta_net",
    "gated_linear",
    "gather_block_tables",
    "gather_rows",
    "gelu",
    "gelu_and_mul",
    "layer_norm",
    "linear",
    "log_probabilities",
    "lora_expand",
    "lora_linear",
    "lora_shrink",
    "norm_rotate_and_cache",
    "paged_attention",
    "plan_attention",
    "plan_delta_net",
    "quantise_activations",
    "quantise_latent_values",
    "quantised_experts",
    "quantised_linear",
    "rms_norm",
    "rms_norm_into",
    "rotary_embedding",
    "route_experts",
    "sample",
    "scatter_rows",
    "silu_and_mul",
    "write_kv_cache",
    "write_latent_cache",
]

if interpreter.is_on():
    interpreter.repair()
