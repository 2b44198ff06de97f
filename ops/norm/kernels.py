"""RMSNorm, plain or with a residual sum before or after it, and LayerNorm."""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.checks import check_tensor, checked_eps
from vllm_plugin.ops.pdl import follow_previous_kernel
from vllm_plugin.ops.runtime import Runtime, replaceable, runtime_for
from vllm_plugin.ops.shapes import FLOAT_DTYPES, ceil_div


@triton.jit(do_not_specialize=["num_rows", "num_inner"])
def _norm_kernel(
    x_ptr, residual_ptr, weight_ptr, bias_ptr, out_ptr, sum_ptr, num_rows, num_inner, eps,
    x_outer_stride, x_inner_stride, residual_outer_stride, residual_inner_stride,
    WIDTH: tl.constexpr, WEIGHT_OFFSET: tl.constexpr, CENTRED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """The residual is added before the norm if there is a `sum_ptr`, and otherwise takes it in."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    outer, inner = row, 0
    if num_inner is not None:
        outer, inner = row // num_inner, row % num_inner
    mask = (row < num_rows) & (column < WIDTH)
    follow_previous_kernel(DEPENDENT)

    x_ptr += outer * x_outer_stride + inner * x_inner_stride
    x = tl.load(x_ptr + column, mask, other=0.0).to(tl.float32)  # [ROWS, COLUMNS]
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + column, column < WIDTH).to(tl.float32) + WEIGHT_OFFSET
    if residual_ptr is not None:
        residual_ptr += outer * residual_outer_stride + inner * residual_inner_stride
        residual = tl.load(residual_ptr + column, mask, other=0.0).to(tl.float32)
    if sum_ptr is not None:
        x += residual
        tl.store(sum_ptr + row * WIDTH + column, x, mask)
    if CENTRED:
        x = tl.where(mask, x - tl.sum(x, axis=1, keep_dims=True) / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / WIDTH + eps)
    if weight_ptr is not None:
        x *= weight
    if bias_ptr is not None:
        x += tl.load(bias_ptr + column, column < WIDTH).to(tl.float32)
    if out_ptr is None:
        tl.store(residual_ptr + column, residual + x, mask)
    else:
        tl.store(out_ptr + row * WIDTH + column, x, mask)


def _as_rows(x: torch.Tensor) -> torch.Tensor:
    """[outer, inner, width]. Heads cut from a wider projection need both strides."""
    return x if x.ndim == 3 else x.reshape(-1, 1, x.shape[-1])


def _launch(
    runtime: Runtime,
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor | None,
    eps: float,
    weight_offset: float,
    out: torch.Tensor | None,
    total: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    centred: bool = False,
) -> None:
    if not x.numel():
        return
    nested = x.ndim == 3
    x = _as_rows(x)
    residual = None if residual is None else _as_rows(residual)
    outer, inner, width = x.shape
    tile = runtime.tiles.rows(width, outer * inner, runtime.limits, whole=True)
    _norm_kernel[(ceil_div(outer * inner, tile.rows),)](
        x, residual, weight, bias, out, total, outer * inner, inner if nested else None, eps,
        *x.stride()[:2], *(x if residual is None else residual).stride()[:2],
        WIDTH=width, WEIGHT_OFFSET=float(weight_offset), CENTRED=centred,
        ROWS=tile.rows, COLUMNS=tile.columns, num_warps=tile.warps, **runtime.launch_options,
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
    """x / sqrt(mean(x²) + eps) * (weight + weight_offset) over the last dimension."""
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
) -> None:
    """stream += rms_norm(x, ...), both of [rows, width]."""
    check_tensor("x", x, (None, None), FLOAT_DTYPES, x.device)
    runtime = _check(x, weight)
    check_tensor("stream", stream, tuple(x.shape), FLOAT_DTYPES, x.device)
    _launch(runtime, x, stream, weight, checked_eps(eps), weight_offset, None)


@replaceable
def layer_norm(
    x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float
) -> torch.Tensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias over the last dimension."""
    runtime = _check(x, weight)
    if bias is not None:
        check_tensor("bias", bias, (x.shape[-1],), FLOAT_DTYPES, x.device)
    out = x.new_empty(x.shape)
    _launch(runtime, x, None, weight, checked_eps(eps), 0.0, out, bias=bias, centred=True)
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
    """`rms_norm(x + residual, ...)`, and that sum, in x's dtype. Neither input is changed."""
    runtime = _check(x, weight)
    check_tensor("residual", residual, tuple(x.shape), FLOAT_DTYPES, x.device)
    out, total = x.new_empty(x.shape), x.new_empty(x.shape)
    _launch(runtime, x, residual, weight, checked_eps(eps), weight_offset, out, total)
    return out, total
