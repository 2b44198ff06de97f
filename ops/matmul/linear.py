"""`linear`: its argument checks, and the choice between our kernels and torch's matmul."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from vllm_plugin.ops.activation.kernels import ACTIVATIONS, activate_and_mul
from vllm_plugin.ops.checks import check_tensor, checked_eps
from vllm_plugin.ops.matmul.invariant import launch_invariant
from vllm_plugin.ops.matmul.small_m import gemv_kernel, small_m_kernel
from vllm_plugin.ops.matmul.tiles import ProductTile
from vllm_plugin.ops.norm.kernels import rms_norm
from vllm_plugin.ops.runtime import Runtime, replaceable, runtime_for
from vllm_plugin.ops.shapes import FLOAT_DTYPES, ProductShape, ceil_div, row_class


class InputNorm(NamedTuple):
    """An RMS norm of x before a matmul. It multiplies by `weight + offset`."""

    weight: torch.Tensor | None = None
    eps: float = 0.0
    offset: float = 0.0


def check_fused(
    x: torch.Tensor,
    weight_rows: int,
    bias: torch.Tensor | None,
    norm_weight: torch.Tensor | None,
    activation: str | None,
    add_to: torch.Tensor | None,
) -> int:
    """Check the norm and the epilogue of a matmul, and return the width of its result."""
    (m, k), device, dtypes = x.shape, x.device, (x.dtype,)
    if bias is not None:
        check_tensor("bias", bias, (weight_rows,), dtypes, device)
    if norm_weight is not None:
        check_tensor("norm_weight", norm_weight, (k,), FLOAT_DTYPES, device)
    if activation not in (None, *ACTIVATIONS):
        raise ValueError(f"activation must be one of {ACTIVATIONS} or None, not {activation!r}")
    n, odd = divmod(weight_rows, 1 if activation is None else 2)
    if odd:
        raise ValueError(f"weight must have an even number of rows to gate, not {weight_rows}")
    if add_to is not None:
        check_tensor("add_to", add_to, (m, n), dtypes, device)
    return n


def _through_torch(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    add_to: torch.Tensor | None,
) -> torch.Tensor:
    if add_to is not None and bias is None and activation is None:
        return add_to.addmm_(x, weight.t())
    out = F.linear(x, weight, bias)
    if activation is not None:
        out = activate_and_mul(out, activation)
    return out if add_to is None else add_to.add_(out)


def _launch(
    runtime: Runtime,
    tile: ProductTile,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    norm: InputNorm,
    activation: str | None,
    add: bool,
    settled: bool,
    out: torch.Tensor,
) -> None:
    k, size = x.shape[1], x.element_size()
    grid = (ceil_div(weight.shape[0], tile.columns),)
    shared = (x, weight, bias, norm.weight, out, out.shape[1], k, weight.stride(0), norm.eps)
    options = {
        "NORM_OFFSET": norm.offset, "ACTIVATION": activation, "ADD": add,
        "EVEN_K": k % tile.depth == 0, "BLOCK_N": tile.columns, "BLOCK_K": tile.depth,
        "num_warps": tile.warps, "num_stages": tile.stages, **runtime.launch_options,
    }  # fmt: skip
    if tile.rows == 1:
        gemv_kernel[grid](*shared, SETTLED=settled, **options)
        return
    aligned = not (weight.data_ptr() | weight.stride(0) * size) % 16
    prefetch_bytes = min(tile.prefetch, k) * size // 16 * 16 if aligned else 0
    small_m_kernel[grid](
        *shared, x.shape[0], x.stride(0), out.stride(0), prefetch_bytes,
        BLOCK_M=tile.rows, K_SLICES=tile.lanes, THREADS=max(32 * tile.warps, tile.columns),
        **options,
    )  # fmt: skip


@replaceable
def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    norm_weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
    activation: str | None = None,
    add_to: torch.Tensor | None = None,
    settled_weight: bool = False,
    unrounded: bool = False,
) -> torch.Tensor:
    """Compute x @ weight.T + bias, for x of [M, K] and weight of [N, K].

    With `norm_weight`, x first goes through `rms_norm`. `activation` is "silu", "gelu" or
    "gelu_tanh", and gates: the result is activation(first half) * second half. With `add_to`, which
    must not overlap x, the result is added to that tensor in place, and it is returned.

    Up to 64 rows, all this is one kernel wherever the tile policy has one; otherwise the matmul is
    torch's. `settled_weight` promises that the two kernels before this call do not write `weight`.
    `unrounded` returns fp32, and takes no bias, activation or `add_to`.
    """
    check_tensor("x", x, (None, None), FLOAT_DTYPES, x.device)
    runtime = runtime_for("x", x)
    m, k = x.shape
    check_tensor("weight", weight, (None, k), (x.dtype,), x.device)
    n = check_fused(x, weight.shape[0], bias, norm_weight, activation, add_to)
    gated = activation is not None
    if unrounded and (gated or bias is not None or add_to is not None):
        raise ValueError("unrounded takes no bias, activation or add_to")

    tile, max_m = None, row_class(m)
    if max_m and weight.numel() and not runtime.invariant:
        shape = ProductShape(weight.shape[0], k, x.dtype, norm_weight is not None, gated)
        tile = runtime.tiles.product(shape, max_m, runtime.limits)
    norm = InputNorm(norm_weight, checked_eps(eps), float(norm_offset))
    # Before its division, x times the norm's weight could overflow an fp16 operand.
    fused = tile and tile.fused_norm and (tile.rows == 1 or x.dtype != torch.float16)
    if norm_weight is not None and not fused:
        x, norm = rms_norm(x, norm_weight, eps, weight_offset=norm_offset), InputNorm()
    in_torch = tile is None and not runtime.invariant
    if in_torch and unrounded and x.dtype != torch.float32:
        if x.is_cuda:
            return torch.mm(x, weight.t(), out_dtype=torch.float32)
        return F.linear(x.float(), weight.float())
    if in_torch:
        return _through_torch(x, weight, bias, activation, add_to)
    dtype = torch.float32 if unrounded else x.dtype
    out = x.new_empty((m, n), dtype=dtype) if add_to is None else add_to
    add = add_to is not None
    if tile is None:
        launch_invariant(runtime, x, weight, bias, activation, add, out)
    else:
        _launch(runtime, tile, x, weight, bias, norm, activation, add, settled_weight, out)
    return out
