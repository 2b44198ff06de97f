"""Dequantises a whole weight at once, for an M so large that torch's matmul repays it."""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.matmul.activation_quant import has_int8_inputs
from vllm_plugin.ops.matmul.formats.base import CHUNK, QuantisedWeight
from vllm_plugin.ops.matmul.formats.bits import has_packed_ptx
from vllm_plugin.ops.matmul.fused_quant import has_fp8_inputs
from vllm_plugin.ops.matmul.quantised.tiles import DEQUANTISE_FROM_M
from vllm_plugin.ops.pdl import pdl_wait_and_trigger
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import ceil_div

_MOST_ELEMENTS = 1 << 29  # A head may have more, and its scratch would take gigabytes.


@triton.jit
def _dequantise_weight_kernel(
    codes_ptr, scales_ptr, zeros_ptr, row_scales_ptr, out_ptr,
    FORMAT: tl.constexpr, N: tl.constexpr, K: tl.constexpr, STRIDE: tl.constexpr,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, SCALE_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr, PACKED_PTX: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    WORDS: tl.constexpr = 8 * FORMAT.bits  # of a chunk
    chunk, offs_n = tl.program_id(0), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    word = chunk * WORDS + tl.arange(0, WORDS)[None, :]
    offs_k = chunk * 128 + tl.arange(0, 128)[None, :]
    row = tl.minimum(offs_n, N - 1).to(tl.int64)
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    scale_row = row // SCALE_ROWS * GROUPS
    pdl_wait_and_trigger(USE_PDL)

    words = tl.load(codes_ptr + row * STRIDE + word, word < STRIDE, other=0)
    if FORMAT.scales_accumulator:
        scale = tl.load(scales_ptr + scale_row + tl.minimum(chunk, GROUPS - 1))
    values = FORMAT.dequantise(
        words, scales_ptr, zeros_ptr, scale_row, chunk, dtype, GROUP, GROUPS, PACKED_PTX
    )
    if FORMAT.scales_accumulator:
        values = values.to(tl.float32) * scale
    if row_scales_ptr is not None:
        values = values.to(tl.float32) * tl.load(row_scales_ptr + row)
    tl.store(out_ptr + row * K + offs_k, values, (offs_n < N) & (offs_k < K))


def pays_to_dequantise(runtime: Runtime, weight: QuantisedWeight, x: torch.Tensor) -> bool:
    """Say whether to dequantise the whole weight, where the portable kernel would run otherwise."""
    quantises_x = has_fp8_inputs(runtime, weight) or has_int8_inputs(weight, x.dtype)
    is_worth_it = len(x) >= DEQUANTISE_FROM_M and weight.n * weight.k <= _MOST_ELEMENTS
    return is_worth_it and not (quantises_x or runtime.invariant)


def dequantise_weight(
    runtime: Runtime, weight: QuantisedWeight, like: torch.Tensor
) -> torch.Tensor:
    """Return the weight's values as [N, K], in `like`'s dtype."""
    out, block_n = (
        like.new_empty((weight.n, weight.k)),
        runtime.tiles.dequantise_block_n(runtime.limits),
    )
    _dequantise_weight_kernel[(ceil_div(weight.k, CHUNK), ceil_div(weight.n, block_n))](
        weight.codes, weight.scales, weight.zeros, weight.row_scales, out,
        FORMAT=weight.format, N=weight.n, K=weight.k, STRIDE=weight.codes.shape[1],
        GROUP=weight.group, GROUPS=weight.scales.shape[1], SCALE_ROWS=weight.scale_rows,
        BLOCK_N=block_n, PACKED_PTX=has_packed_ptx(runtime.limits), **runtime.launch_options,
    )  # fmt: skip
    return out
