"""The epilogue that every matmul kernel shares: bias, gated activation, residual, quantisation.

Accumulators are fp32 [BLOCK_N, BLOCK_M]. Under a gated activation, a kernel either has one for the
gate and one for the up projection, or one whose rows alternate between them in runs of RUN.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.activation.kernels import activate, sigmoid
from vllm_plugin.ops.fp8 import scale_to_fit, to_codes


class Epilogue(NamedTuple):
    """What a matmul does to its result, in this order."""

    bias: torch.Tensor | None = None
    activation: str | None = None  # gated: activation(first half) * second half
    residual: torch.Tensor | None = None  # It is added to in place, and must not overlap x.
    # Quantise a gated result to FP8 in blocks, wherever that beats a separate kernel.
    quantise: bool = False
    fp32: bool = False  # Leave the result unrounded. Only for a plain weight, and alone.


NO_EPILOGUE = Epilogue()


@triton.jit
def weight_rows(index, N, ACTIVATION: tl.constexpr, RUN: tl.constexpr):
    """Map indices along N to rows of the weight. Past N the last repeats, so loads need no mask.

    With a RUN of 8, an MMA leaves a gate and its up row in the same thread.
    """
    if ACTIVATION is None:
        row = tl.minimum(index, N - 1)
    else:
        row = tl.minimum(index // (2 * RUN) * RUN + index % RUN, N - 1) + index // RUN % 2 * N
    return row


@triton.jit
def add_bias(acc, bias_ptr, weight_row):
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + weight_row).to(tl.float32)
    return acc


@triton.jit
def gated_activation(gate, up, ACTIVATION: tl.constexpr):
    """Compute activation(gate) * up, or gpt-oss's clamped SwiGLU."""
    if ACTIVATION == "swigluoai":
        gate = tl.minimum(gate, 7.0)
        out = gate * sigmoid(1.702 * gate) * (tl.minimum(tl.maximum(up, -7.0), 7.0) + 1.0)
    else:
        out = activate(gate, ACTIVATION) * up
    return out


@triton.jit
def bias_and_gate(acc, bias_ptr, weight_row, ACTIVATION: tl.constexpr, RUN: tl.constexpr):
    """Add the bias to rows that `weight_rows` has ordered, and gate them, which halves them."""
    acc = add_bias(acc, bias_ptr, weight_row)
    if ACTIVATION is not None:
        OUT_N: tl.constexpr = acc.shape[0] // 2
        BLOCK_M: tl.constexpr = acc.shape[1]
        runs = tl.reshape(acc, [OUT_N // RUN, 2, RUN, BLOCK_M])
        gate, up = tl.split(tl.permute(runs, [0, 2, 3, 1]))
        acc = tl.reshape(gated_activation(gate, up, ACTIVATION), [OUT_N, BLOCK_M])
    return acc


@triton.jit
def add_residual(acc, out_ptrs, mask, ADD: tl.constexpr):
    """With ADD, add what the output holds already."""
    if ADD:
        acc += tl.load(out_ptrs, mask).to(tl.float32)
    return acc


@triton.jit
def quantise_blocks(acc, scale_ptrs, first_block, mask, BLOCKS: tl.constexpr):
    """Quantise whole blocks of 128 outputs, and store their scales, of which a row has BLOCKS."""
    blocks = tl.reshape(acc, [acc.shape[0] // 128, 128, acc.shape[1]])
    scale = scale_to_fit(tl.max(tl.abs(blocks), axis=1))
    block = first_block + tl.arange(0, scale.shape[0])[:, None]
    tl.store(scale_ptrs + block, scale, mask & (block < BLOCKS))
    return tl.reshape(to_codes(blocks, scale[:, None, :]), acc.shape)
