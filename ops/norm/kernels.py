"""RMSNorm, plain or fused with a residual add before or after it, and LayerNorm."""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.checks import check_tensor, checked_eps
from vllm_plugin.ops.pdl import pdl_wait_and_trigger, touch_in_l2
from vllm_plugin.ops.runtime import Runtime, replaceable, runtime_for
from vllm_plugin.ops.shapes import FLOAT_DTYPES, ceil_div


@triton.jit(do_not_specialize=["M", "num_heads"])
def _norm_kernel(
    x_ptr, residual_ptr, weight_ptr, bias_ptr, out_ptr, residual_out_ptr, scale_ptr,
    M, num_heads, eps, x_token_stride, x_head_stride, residual_token_stride, residual_head_stride,
    N: tl.constexpr, WEIGHT_OFFSET: tl.constexpr, SUBTRACT_MEAN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Normalise M rows of N: RMSNorm, or LayerNorm with SUBTRACT_MEAN.

    With `residual_out_ptr`, the residual is added before the norm and the sum is stored there.
    Without `out_ptr`, the normalised row is added to the residual in place, which is then scaled.
    """
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.arange(0, BLOCK_N)[None, :]
    token, head = row, 0
    if num_heads is not None:
        token, head = row // num_heads, row % num_heads
    mask = (row < M) & (column < N)
    if USE_PDL and weight_ptr is not None:  # Every other input is in L2 already.
        sector = tl.arange(0, max(BLOCK_N // 16, 1)) * 16
        touch_in_l2(weight_ptr + sector, (sector < N) & (tl.program_id(0) == 0))
    pdl_wait_and_trigger(USE_PDL)

    x_ptr += token * x_token_stride + head * x_head_stride
    x = tl.load(x_ptr + column, mask, other=0.0).to(tl.float32)  # [BLOCK_M, BLOCK_N]
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + column, column < N).to(tl.float32) + WEIGHT_OFFSET
    if residual_ptr is not None:
        residual_ptr += token * residual_token_stride + head * residual_head_stride
        residual = tl.load(residual_ptr + column, mask, other=0.0).to(tl.float32)
    if scale_ptr is not None:
        scale = tl.load(scale_ptr).to(tl.float32)
    if residual_out_ptr is not None:
        x += residual
        tl.store(residual_out_ptr + row * N + column, x, mask)
    if SUBTRACT_MEAN:
        x = tl.where(mask, x - tl.sum(x, axis=1, keep_dims=True) / N, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / N + eps)
    if weight_ptr is not None:
        x *= weight
    if bias_ptr is not None:
        x += tl.load(bias_ptr + column, column < N).to(tl.float32)
    if out_ptr is None:
        x += residual
        if scale_ptr is not None:
            x *= scale
        tl.store(residual_ptr + column, x, mask)
    else:
        tl.store(out_ptr + row * N + column, x, mask)


def _as_3d(x: torch.Tensor) -> torch.Tensor:
    """Reshape to [tokens, heads, width]. Heads sliced from a wider projection need both strides."""
    return x if x.ndim == 3 else x.reshape(-1, 1, x.shape[-1])


def _launch(
    runtime: Runtime,
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor | None,
    eps: float,
    weight_offset: float,
    out: torch.Tensor | None,
    residual_out: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    subtract_mean: bool = False,
    scale: torch.Tensor | None = None,
) -> None:
    if not x.numel():
        return
    per_head = x.ndim == 3
    x = _as_3d(x)
    residual = None if residual is None else _as_3d(residual)
    tokens, heads, width = x.shape
    tile = runtime.tiles.rows(width, tokens * heads, runtime.limits, whole=True)
    _norm_kernel[(ceil_div(tokens * heads, tile.rows),)](
        x, residual, weight, bias, out, residual_out, scale,
        tokens * heads, heads if per_head else None, eps,
        *x.stride()[:2], *(x if residual is None else residual).stride()[:2],
        N=width, WEIGHT_OFFSET=float(weight_offset), SUBTRACT_MEAN=subtract_mean,
        BLOCK_M=tile.rows, BLOCK_N=tile.columns, num_warps=tile.warps, **runtime.launch_options,
    )  # fmt: skip


def _check(x: torch.Tensor, weight: torch.Tensor | None) -> Runtime:
    check_tensor("x", x, None, FLOAT_DTYPES, x.device)
    runtime = runtime_for("x", x)
    if weight is not None:
        check_tensor("weight", weight, (x.shape[-1],), FLOAT_DTYPES, x.device)
    return runtime


@replaceable
def rms_norm(
    x: torch.Tensor, weight: torch.Tensor | None, eps: float, *, weight_offset: float = 0.0
) -> torch.Tensor:
    """Compute x / sqrt(mean(x²) + eps) * (weight + weight_offset) over the last dimension."""
    runtime = _check(x, weight)
    out = x.new_empty(x.shape)
    _launch(runtime, x, None, weight, checked_eps(eps), weight_offset, out)
    return out


@replaceable
def rms_norm_into(
    stream: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    eps: float,
    *,
    weight_offset: float = 0.0,
    scale: torch.Tensor | None = None,
) -> None:
    """Add `rms_norm(x, ...)` in place to `stream`, the residual. Both are [rows, width].

    The sum is multiplied by `scale`, a tensor of one element.
    """
    check_tensor("x", x, (None, None), FLOAT_DTYPES, x.device)
    runtime = _check(x, weight)
    check_tensor("stream", stream, tuple(x.shape), FLOAT_DTYPES, x.device)
    if scale is not None:
        check_tensor("scale", scale, (1,), FLOAT_DTYPES, x.device)
    _launch(runtime, x, stream, weight, checked_eps(eps), weight_offset, None, scale=scale)


@replaceable
def layer_norm(
    x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float
) -> torch.Tensor:
    """Compute (x - mean) / sqrt(variance + eps) * weight + bias over the last dimension."""
    runtime = _check(x, weight)
    if bias is not None:
        check_tensor("bias", bias, (x.shape[-1],), FLOAT_DTYPES, x.device)
    out = x.new_empty(x.shape)
    _launch(runtime, x, None, weight, checked_eps(eps), 0.0, out, bias=bias, subtract_mean=True)
    return out


@replaceable
def add_rms_norm(
    x: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor | None,
    eps: float,
    *,
    weight_offset: float = 0.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `rms_norm(x + residual, ...)` and that sum, in x's dtype. Neither input is changed."""
    runtime = _check(x, weight)
    check_tensor("residual", residual, tuple(x.shape), FLOAT_DTYPES, x.device)
    out, residual_out = x.new_empty(x.shape), x.new_empty(x.shape)
    _launch(runtime, x, residual, weight, checked_eps(eps), weight_offset, out, residual_out)
    return out, residual_out
