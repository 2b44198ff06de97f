"""Activation kernels. A gated one is activation(gate) * up, on rows of [gate | up]."""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.checks import check_tensor
from vllm_plugin.ops.pdl import pdl_wait_and_trigger
from vllm_plugin.ops.runtime import replaceable, runtime_for
from vllm_plugin.ops.shapes import FLOAT_DTYPES, ceil_div

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


@triton.jit
def sigmoid(x):
    """Compute the sigmoid without overflow: only non-positive values are exponentiated."""
    small = tl.exp(-tl.abs(x))
    return tl.where(x >= 0, 1.0, small) / (1.0 + small)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    """Apply one of ACTIVATIONS to fp32 values."""
    if ACTIVATION == "silu":
        gate = sigmoid(x)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), and the constant is 2 * sqrt(2 / pi).
        gate = sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    return x * gate


@triton.jit(do_not_specialize=["M"])
def _activation_kernel(
    x_ptr, out_ptr, M, x_stride,
    N: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Write activation(x), or activation(gate) * up if GATED, as [M, N]."""
    N_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    row = (tl.program_id(0) // N_TILES).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(0) % N_TILES * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = (row < M) & (column < N)
    pdl_wait_and_trigger(USE_PDL)

    gate = tl.load(x_ptr + row * x_stride + column, mask).to(tl.float32)  # [BLOCK_M, BLOCK_N]
    gate = tl.maximum(gate, -1e30, propagate_nan=tl.PropagateNan.ALL)  # -inf gives 0, not NaN
    up = tl.load(x_ptr + row * x_stride + N + column, mask).to(tl.float32) if GATED else 1.0
    tl.store(out_ptr + row * N + column, activate(gate, ACTIVATION) * up, mask)


def _activation(x: torch.Tensor, activation: str, gated: bool = True) -> torch.Tensor:
    check_tensor("x", x, None, FLOAT_DTYPES, x.device)
    runtime = runtime_for("x", x)
    width, odd = divmod(x.shape[-1], 1 + gated)
    if odd:
        raise ValueError(f"x must have an even last dimension, not {x.shape[-1]}")
    out = x.new_empty((*x.shape[:-1], width))
    if out.numel():
        rows = x.reshape(-1, x.shape[-1])
        num_rows = rows.shape[0]
        tile = runtime.tiles.rows(width, num_rows, runtime.limits, whole=False)
        _activation_kernel[(ceil_div(num_rows, tile.rows) * ceil_div(width, tile.columns),)](
            rows, out, num_rows, rows.stride(0), N=width, ACTIVATION=activation, GATED=gated,
            BLOCK_M=tile.rows, BLOCK_N=tile.columns, num_warps=tile.warps, **runtime.launch_options,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["M"])
def _gate_and_mul_kernel(
    gate_ptr, x_ptr, out_ptr, M, gate_strides, x_strides,
    HEADS: tl.constexpr, N: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    token, head, mask = row // HEADS, row % HEADS, (row < M) & (column < N)
    pdl_wait_and_trigger(USE_PDL)

    gate = tl.load(gate_ptr + token * gate_strides[0] + head * gate_strides[1] + column, mask)
    gate = tl.maximum(gate.to(tl.float32), -1e30, propagate_nan=tl.PropagateNan.ALL)
    x = tl.load(x_ptr + token * x_strides[0] + head * x_strides[1] + column, mask).to(tl.float32)
    x *= sigmoid(gate) if ACTIVATION == "sigmoid" else activate(gate, ACTIVATION)
    tl.store(out_ptr + row * N + column, x, mask)


@replaceable
def gate_and_mul(gate: torch.Tensor, x: torch.Tensor, activation: str) -> torch.Tensor:
    """Compute activation(gate) * x, for two tensors of [tokens, d] or [tokens, heads, d].

    `activation` is "sigmoid", "silu", "gelu" or "gelu_tanh".
    """
    check_tensor("gate", gate, (None,) * (3 if gate.ndim == 3 else 2), FLOAT_DTYPES, gate.device)
    check_tensor("x", x, tuple(gate.shape), (gate.dtype,), gate.device)
    if activation not in (known := ("sigmoid", *ACTIVATIONS)):
        raise ValueError(f"activation must be one of {known}, not {activation!r}")
    runtime, out = runtime_for("gate", gate), x.new_empty(x.shape)
    if out.numel():
        gate, x = (each if each.ndim == 3 else each[:, None] for each in (gate, x))
        rows, width = len(x) * x.shape[1], x.shape[2]
        tile = runtime.tiles.rows(width, rows, runtime.limits, whole=False)
        _gate_and_mul_kernel[(ceil_div(rows, tile.rows), ceil_div(width, tile.columns))](
            gate, x, out, rows, gate.stride()[:2], x.stride()[:2],
            HEADS=x.shape[1], N=width, ACTIVATION=activation, BLOCK_M=tile.rows,
            BLOCK_N=tile.columns, num_warps=tile.warps, **runtime.launch_options,
        )  # fmt: skip
    return out


def _gelu_name(approximate: str) -> str:
    if approximate not in ("none", "tanh"):
        raise ValueError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return "gelu_tanh" if approximate == "tanh" else "gelu"


@replaceable
def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    """Compute silu(x[..., :d]) * x[..., d:] for x of [..., 2d]."""
    return _activation(x, "silu")


@replaceable
def gelu_and_mul(x: torch.Tensor, *, approximate: str = "none") -> torch.Tensor:
    """Compute gelu(x[..., :d]) * x[..., d:] for x of [..., 2d].

    `approximate` is "none" or "tanh".
    """
    return _activation(x, _gelu_name(approximate))


@replaceable
def gelu(x: torch.Tensor, *, approximate: str = "none") -> torch.Tensor:
    """Compute GELU elementwise, without a gate."""
    return _activation(x, _gelu_name(approximate), gated=False)


def activate_and_mul(x: torch.Tensor, activation: str) -> torch.Tensor:
    """Call the public gated op for `activation`, one of ACTIVATIONS."""
    if activation == "silu":
        return silu_and_mul(x)
    return gelu_and_mul(x, approximate="tanh" if activation == "gelu_tanh" else "none")
