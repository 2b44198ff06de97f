"""Decoding a whole weight at once, for so many rows that torch's product repays it."""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.matmul.quantised.tiles import expansion_rows
from vllm_plugin.ops.matmul.quantised.unpack import can_pair, decode_fp8, decode_nibbles
from vllm_plugin.ops.pdl import follow_previous_kernel
from vllm_plugin.ops.quantised.weights import CHUNK, QuantisedWeight
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import ceil_div


@triton.jit
def _expand_weight_kernel(
    codes_ptr, scales_ptr, zeros_ptr, out_ptr,
    KIND: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, STRIDE: tl.constexpr,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, SCALE_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, PAIRED: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    WORDS: tl.constexpr = 64 if KIND == "fp8" else 32
    chunk, output = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    word, k = chunk * WORDS + tl.arange(0, WORDS)[None, :], chunk * 128 + tl.arange(0, 128)[None, :]
    row = tl.minimum(output, OUTPUTS - 1).to(tl.int64)
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    scale_row = row // SCALE_ROWS * GROUPS
    follow_previous_kernel(DEPENDENT)

    words = tl.load(codes_ptr + row * STRIDE + word, word < STRIDE, other=0)
    if KIND == "fp8":
        scale = tl.load(scales_ptr + scale_row + tl.minimum(chunk, GROUPS - 1))
        values = decode_fp8(words, dtype, PAIRED).to(tl.float32) * scale
    else:
        values = decode_nibbles(
            words, scales_ptr, zeros_ptr, scale_row, chunk, dtype, KIND, GROUP, GROUPS, PAIRED
        )
    tl.store(out_ptr + row * DEPTH + k, values, (output < OUTPUTS) & (k < DEPTH))


def expand_weight(runtime: Runtime, weight: QuantisedWeight, like: torch.Tensor) -> torch.Tensor:
    out, columns = like.new_empty((weight.outputs, weight.depth)), expansion_rows(runtime.limits)
    _expand_weight_kernel[(ceil_div(weight.depth, CHUNK), ceil_div(weight.outputs, columns))](
        weight.codes, weight.scales, weight.zeros, out,
        KIND=weight.kind, OUTPUTS=weight.outputs, DEPTH=weight.depth, STRIDE=weight.codes.shape[1],
        GROUP=weight.group, GROUPS=weight.scales.shape[1], SCALE_ROWS=weight.scale_rows,
        COLUMNS=columns, PAIRED=can_pair(runtime.limits), **runtime.launch_options,
    )  # fmt: skip
    return out
