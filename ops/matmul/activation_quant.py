"""Activation quantisation: a matmul's input in FP8 or INT8, with the norm or activation before."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.activation.kernels import activate
from vllm_plugin.ops.fp8 import as_stored, scale_to_fit, to_codes
from vllm_plugin.ops.matmul.formats.base import CHUNK, QuantisedWeight, count_groups
from vllm_plugin.ops.matmul.input_norm import NO_NORM, InputNorm
from vllm_plugin.ops.pdl import pdl_wait_and_trigger
from vllm_plugin.ops.runtime import replaceable, runtime_for
from vllm_plugin.ops.shapes import FP8, ceil_div

_MAX_BLOCK_M = 256


@dataclass(frozen=True)
class QuantisedActivations:
    """A matmul's input of [M, K], which an earlier kernel has quantised."""

    codes: torch.Tensor  # FP8 or INT8, with unwritten rows more: TMA is slow out of bounds
    scales: torch.Tensor  # fp32, one for each `group` elements of a row
    group: int  # a multiple of 128, or 0 for the whole row
    dtype: torch.dtype  # the model's

    def __len__(self) -> int:
        return len(self.scales)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def by_head(self, heads: int) -> torch.Tensor:
        """View the codes as [M, heads, head size]."""
        return self.codes[: len(self)].unflatten(1, (heads, -1))

    def chunks_per_scale(self, weight: QuantisedWeight) -> int:
        """Count the chunks of K that share a scale of x; 0 if the epilogue applies all scales."""
        if self.scales.shape[1] > 1:
            return self.group // CHUNK
        return ceil_div(weight.k, CHUNK) if weight.group else 0


Activations = torch.Tensor | QuantisedActivations


def has_int8_inputs(weight: QuantisedWeight, dtype: torch.dtype) -> bool:
    """Say whether a large batch is quantised to INT8 for this weight. An fp32 model stays exact."""
    return weight.int8_inputs and dtype.itemsize == 2


def empty_quantised(
    like: Activations, m: int, k: int, group: int = CHUNK, dtype: torch.dtype = FP8
) -> QuantisedActivations:
    """Allocate quantised activations of [m, k], for a model of `like`'s dtype and device."""
    padded_m = ceil_div(m, _MAX_BLOCK_M) * _MAX_BLOCK_M
    codes = torch.empty((padded_m, k), dtype=dtype, device=like.device)
    scales = codes.new_empty((m, count_groups(k, group)), dtype=torch.float32)
    return QuantisedActivations(codes, scales, group, like.dtype)


def output_tensors(out: Activations) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the tensor that a kernel stores its result in, and the scales if it quantises."""
    if isinstance(out, QuantisedActivations):
        return as_stored(out.codes), out.scales
    return out, None


@triton.jit(do_not_specialize=["M"])
def _quantise_activations_kernel(
    x_ptr, norm_ptr, bias_ptr, unquantised_ptr, codes_ptr, scales_ptr, M, x_stride, eps,
    K: tl.constexpr, GROUPS: tl.constexpr, NORM_OFFSET: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None, None]
    group = tl.arange(0, BLOCK_K // GROUP)[None, :, None]
    offs_k = group * GROUP + tl.arange(0, GROUP)[None, None, :]
    mask = (offs_m < M) & (offs_k < K)
    pdl_wait_and_trigger(USE_PDL)

    x = tl.load(x_ptr + offs_m * x_stride + offs_k, mask, other=0.0).to(tl.float32)
    if bias_ptr is not None:
        x = tl.where(mask, x - _row_sum(x) / K, 0.0)
    if norm_ptr is not None:
        squares = _row_sum(x * x)
        norm_weight = tl.load(norm_ptr + offs_k, offs_k < K, other=0.0).to(tl.float32)
        x *= tl.rsqrt(squares / K + eps) * (norm_weight + NORM_OFFSET)
    if bias_ptr is not None:
        x += tl.load(bias_ptr + offs_k, offs_k < K, other=0.0).to(tl.float32)
    if ACTIVATION is not None:
        x = activate(x, ACTIVATION)
    if unquantised_ptr is not None:
        tl.store(unquantised_ptr + offs_m * K + offs_k, x, mask)
    IS_INT8: tl.constexpr = codes_ptr.dtype.element_ty == tl.int8
    largest = tl.max(tl.abs(x), axis=2, keep_dims=True)
    scale = tl.maximum(largest, 1e-12) / 127.0 if IS_INT8 else scale_to_fit(largest)
    tl.store(scales_ptr + offs_m * GROUPS + group, scale, (offs_m < M) & (group < GROUPS))
    code_ptrs = codes_ptr + offs_m * K + offs_k
    tl.store(code_ptrs, _to_int8(x, scale) if IS_INT8 else to_codes(x, scale), mask)


@triton.jit
def _to_int8(values, scale):
    """Quantise to INT8. Adding 1.5 * 2 ** 23 leaves the nearest integer in the lowest bits."""
    return (values * (1.0 / scale) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _row_sum(x):
    return tl.sum(tl.sum(x, axis=2, keep_dims=True), axis=1, keep_dims=True)


@replaceable
def quantise_activations(
    x: torch.Tensor,
    group: int,
    norm: InputNorm = NO_NORM,
    *,
    norm_bias: torch.Tensor | None = None,
    activation: str | None = None,
    unquantised: torch.Tensor | None = None,
    out: QuantisedActivations | None = None,
) -> QuantisedActivations:
    """Apply the norm and the ungated activation, and quantise with a scale for each `group`.

    `norm_bias` makes the norm a LayerNorm. `unquantised` also gets the result, in x's dtype. The
    codes are FP8, unless `out` has INT8 ones.
    """
    runtime, (m, k) = runtime_for("x", x), x.shape
    if out is None:
        out = empty_quantised(x, m, k, group)
    tile = runtime.tiles.rows(k, m, runtime.limits, whole=True)
    warps = min(tile.warps, max(4, tile.columns // 1024))  # tuned on an H200
    _quantise_activations_kernel[(ceil_div(m, tile.rows),)](
        x, norm.weight, norm_bias, unquantised, *output_tensors(out), m, x.stride(0), norm.eps,
        K=k, GROUPS=out.scales.shape[1], NORM_OFFSET=norm.offset, ACTIVATION=activation,
        BLOCK_M=tile.rows, BLOCK_K=tile.columns, GROUP=group or tile.columns,
        num_warps=warps, **runtime.launch_options,
    )  # fmt: skip
    return out


def quantise_to_int8(x: torch.Tensor, norm: InputNorm = NO_NORM) -> QuantisedActivations:
    """Apply the norm, and quantise to INT8 with a scale for each row."""
    m, k = x.shape
    return quantise_activations(x, 0, norm, out=empty_quantised(x, m, k, 0, torch.int8))
