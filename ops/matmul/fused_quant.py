"""Fused output quantisation: when the kernel before an FP8 matmul should quantise its input.

A norm or an ungated activation sees whole rows, and quantises as the matmul would. No program of
attention or of a gated matmul does, so there each block of a row gets a scale of its own.
"""

from vllm_plugin.ops.matmul.activation_quant import Activations
from vllm_plugin.ops.matmul.epilogue import Epilogue
from vllm_plugin.ops.matmul.formats.base import CHUNK, QuantisedWeight
from vllm_plugin.ops.matmul.hopper import launch as hopper
from vllm_plugin.ops.matmul.hopper.tiles import SMALL_M
from vllm_plugin.ops.matmul.quantised.tiles import MIN_FP8_BLOCK_M
from vllm_plugin.ops.runtime import Runtime, runtime_for

_MEMORY_BOUND_M = 64
# Fused quantisation would bypass a target's own versions of these ops.
_BYPASSED_OPS = {"quantised_linear", "quantised_experts", "paged_attention"}


def has_fp8_inputs(runtime: Runtime, weight: QuantisedWeight) -> bool:
    """Say whether both the weight and the chip allow a quantised x."""
    return weight.fp8_inputs and runtime.limits.fp8


def can_prequantise(runtime: Runtime, weight: QuantisedWeight) -> bool:
    """Say whether an earlier kernel may quantise the input of this weight's matmul."""
    return has_fp8_inputs(runtime, weight) and not _BYPASSED_OPS & runtime.kernels.keys()


def pays_in_portable_kernel(runtime: Runtime, weight: QuantisedWeight, m: float) -> bool:
    """Say whether the portable kernel gains by fused quantisation of this weight's input.

    The tile that quantises is slower until M outgrows one. Only a weight with block scales takes x
    with block scales at no cost.
    """
    in_blocks = weight.group > 0 and weight.k % CHUNK == 0
    return has_fp8_inputs(runtime, weight) and in_blocks and m > MIN_FP8_BLOCK_M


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


def quantises_output(
    runtime: Runtime, x: Activations, weight: QuantisedWeight, epilogue: Epilogue, on_hopper: bool
) -> bool:
    """Say whether this matmul can quantise its output, and is faster than a separate kernel."""
    if epilogue.activation is None or epilogue.residual is not None or weight.n % (2 * CHUNK):
        return False
    if not takes_quantised(weight, x, epilogue.activation):
        return False
    return not on_hopper or hopper.fused_quant_tile(runtime, x, weight) is not None
