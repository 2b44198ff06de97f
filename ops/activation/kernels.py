"""Activations. A gated one is activation(first half of a row) * second half."""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.checks import check_tensor
from vllm_plugin.ops.pdl import follow_previous_kernel
from vllm_plugin.ops.runtime import replaceable, runtime_for
from vllm_plugin.ops.shapes import FLOAT_DTYPES, ceil_div

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


@triton.jit
def sigmoid(x):
    """Exponentiates nothing positive, so it cannot overflow."""
    small = tl.exp(-tl.abs(x))
    return tl.where(x >= 0, 1.0, small) / (1.0 + small)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        gate = sigmoid(x)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), and the constant is 2 * sqrt(2 / pi).
        gate = sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    return x * gate


@triton.jit(do_not_specialize=["num_rows"])
def _activation_kernel(
    x_ptr, out_ptr, num_rows, x_stride,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    TILES_PER_ROW: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // TILES_PER_ROW).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % TILES_PER_ROW * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (row < num_rows) & (column < WIDTH)
    follow_previous_kernel(DEPENDENT)

    gate = tl.load(x_ptr + row * x_stride + column, mask).to(tl.float32)  # [ROWS, COLUMNS]
    gate = tl.maximum(gate, -1e30, propagate_nan=tl.PropagateNan.ALL)  # -inf gives 0, not NaN
    up = tl.load(x_ptr + row * x_stride + WIDTH + column, mask).to(tl.float32) if GATED else 1.0
    tl.store(out_ptr + row * WIDTH + column, activate(gate, ACTIVATION) * up, mask)


def _activation(x: torch.Tensor, activation: str, gated: bool = True) -> torch.Tensor:
    check_tensor("x", x, None, FLOAT_DTYPES, x.device)
    runtime = runtime_for("x", x)
    width, odd = divmod(x.shape[-1], 1 + gated)
    if odd:
        raise ValueError(f"x must have an even last dimension, not {x.shape[-1]}")
    out = x.new_empty((*x.shape[:-1], width))
    if out.numel():
        rows = x.reshape(-1, x.shape[-1])
        count = rows.shape[0]
        tile = runtime.tiles.rows(width, count, runtime.limits, whole=False)
        _activation_kernel[(ceil_div(count, tile.rows) * ceil_div(width, tile.columns),)](
            rows, out, count, rows.stride(0), WIDTH=width, ACTIVATION=activation, GATED=gated,
            ROWS=tile.rows, COLUMNS=tile.columns, num_warps=tile.warps, **runtime.launch_options,
        )  # fmt: skip
    return out


def _gelu_kind(approximate: str) -> str:
    if approximate not in ("none", "tanh"):
        raise ValueError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return "gelu_tanh" if approximate == "tanh" else "gelu"


@replaceable
def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    """silu(x[..., :d]) * x[..., d:] for x of [..., 2d]."""
    return _activation(x, "silu")


@replaceable
def gelu_and_mul(x: torch.Tensor, *, approximate: str = "none") -> torch.Tensor:
    """gelu(x[..., :d]) * x[..., d:] for x of [..., 2d]. `approximate` is "none" or "tanh"."""
    return _activation(x, _gelu_kind(approximate))


@replaceable
def gelu(x: torch.Tensor, *, approximate: str = "none") -> torch.Tensor:
    """Without a gate."""
    return _activation(x, _gelu_kind(approximate), gated=False)


def activate_and_mul(x: torch.Tensor, activation: str) -> torch.Tensor:
    """The public op for one of ACTIVATIONS."""
    if activation == "silu":
        return silu_and_mul(x)
    return gelu_and_mul(x, approximate="tanh" if activation == "gelu_tanh" else "none")
