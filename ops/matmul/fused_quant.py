"""Fused output quantisation: when the kernel before an FP8 matmul should quantise its input.

A norm or an ungated activation sees whole rows, and quantises as the matmul would. No program of
attention or of a gated matmul does, so there each block of a row gets a scale of its own.
"""

import torch

from vllm_plugin.ops.matmul.activation_quant import (
    NO_NORM,
    Activations,
    RoundedRows,
    empty_quantised,
)
from vllm_plugin.ops.matmul.formats.base import CHUNK, QuantisedWeight
from vllm_plugin.ops.matmul.hopper import launch as hopper
from vllm_plugin.ops.matmul.hopper.tiles import SMALL_M
from vllm_plugin.ops.matmul.linear import InputNorm
from vllm_plugin.ops.matmul.quantised.launch import RowTiling, launch_matmul
from vllm_plugin.ops.matmul.quantised.tiles import MIN_FP8_BLOCK_M
from vllm_plugin.ops.runtime import Runtime, runtime_for
from vllm_plugin.ops.shapes import ceil_div

_MEMORY_BOUND_M = 64
# Fused quantisation would bypass a target's own versions of these ops.
_BYPASSED_OPS = {"quantised_linear", "quantised_experts", "paged_attention"}


def _has_fp8_inputs(runtime: Runtime, weight: QuantisedWeight) -> bool:
    return weight.fp8_inputs and runtime.limits.fp8


def can_prequantise(runtime: Runtime, weight: QuantisedWeight) -> bool:
    """Say whether an earlier kernel may quantise the input of this weight's matmul."""
    return _has_fp8_inputs(runtime, weight) and not _BYPASSED_OPS & runtime.kernels.keys()


def pays_in_portable_kernel(runtime: Runtime, weight: QuantisedWeight, m: float) -> bool:
    """Say whether the portable kernel gains by fused quantisation of this weight's input.

    The tile that quantises is slower until M outgrows one. Only a weight with block scales takes x
    with block scales at no cost.
    """
    in_blocks = weight.group > 0 and weight.k % CHUNK == 0
    return _has_fp8_inputs(runtime, weight) and in_blocks and m > MIN_FP8_BLOCK_M


def attention_scale_group(head_size: int, group: int) -> int | None:
    """Return how many of attention's outputs share a scale, with `group` heads to a KV head.

    None means that it cannot quantise them, because a block would span several programs.
    """
    if head_size % CHUNK == 0:
        return head_size
    return CHUNK if 2 * head_size == CHUNK and group % 2 == 0 else None


def takes_quantised(
    weight: QuantisedWeight, like: Activations, activation: str | None = None
) -> bool:
    """Say whether this weight's matmul would itself quantise an input like `like`."""
    runtime = runtime_for("x", like)
    if not can_prequantise(runtime, weight):
        return False
    if hopper.supports(runtime, like, weight, activation):
        return len(like) > SMALL_M
    return runtime.tiles.quantised_block_m(len(like), like.dtype, runtime.limits) >= MIN_FP8_BLOCK_M


def prefers_block_scales(weight: QuantisedWeight, like: Activations) -> bool:
    """Say whether this weight's matmul gains by an input that comes with a scale for each block."""
    if weight.k % CHUNK or not takes_quantised(weight, like):
        return False
    runtime = runtime_for("x", like)
    if hopper.supports(runtime, like, weight, None):
        # In a compute-bound matmul, block scales cost more than a separate quantisation kernel.
        return weight.group > 0 or len(like) <= _MEMORY_BOUND_M
    return pays_in_portable_kernel(runtime, weight, len(like))


def gate_and_quantise(
    x: Activations,
    weight: QuantisedWeight,
    bias: torch.Tensor | None,
    activation: str,
    norm: InputNorm,
) -> RoundedRows | None:
    """Run a gated matmul that quantises its output, or return None where that would be slow."""
    runtime, m = runtime_for("x", x), len(x)
    if not takes_quantised(weight, x, activation):
        return None
    on_hopper = hopper.supports(runtime, x, weight, activation)
    if on_hopper and hopper.fused_quant_tile(runtime, x, weight) is None:
        return None
    out = empty_quantised(x, m, weight.n // 2)
    arguments = x, weight, bias, activation, out, False, norm
    if on_hopper:
        hopper.launch_matmul(runtime, *arguments)
    else:
        launch_matmul(runtime, RowTiling(MIN_FP8_BLOCK_M, ceil_div(m, MIN_FP8_BLOCK_M)), *arguments)
    return out


def matmul_prequantised(
    x: RoundedRows,
    weight: QuantisedWeight,
    bias: torch.Tensor | None = None,
    add_to: torch.Tensor | None = None,
    activation: str | None = None,
) -> torch.Tensor:
    """Run a matmul on quantised activations."""
    runtime, m = runtime_for("x", x), len(x)
    n = weight.n // (1 if activation is None else 2)
    out = x.codes.new_empty((m, n), dtype=x.dtype) if add_to is None else add_to
    arguments = x, weight, bias, activation, out, add_to is not None, NO_NORM
    if hopper.supports(runtime, x, weight, activation):
        hopper.launch_matmul(runtime, *arguments)
    else:
        block_m = max(runtime.tiles.quantised_block_m(m, x.dtype, runtime.limits), MIN_FP8_BLOCK_M)
        launch_matmul(runtime, RowTiling(block_m, ceil_div(m, block_m)), *arguments)
    return out
