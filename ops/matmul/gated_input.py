"""A matmul whose input is gated first, as in Gemma 4's per-layer embedding.

For one row of a short K, every program gates the row by itself, which is cheaper than a launch.
"""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.activation.kernels import ACTIVATIONS, activate, gate_and_mul
from vllm_plugin.ops.checks import check_tensor
from vllm_plugin.ops.matmul.dispatch import small_m_tile
from vllm_plugin.ops.matmul.epilogue import NO_EPILOGUE
from vllm_plugin.ops.matmul.input_norm import NO_NORM
from vllm_plugin.ops.matmul.linear import linear
from vllm_plugin.ops.pdl import pdl_wait_and_trigger
from vllm_plugin.ops.runtime import replaceable, runtime_for
from vllm_plugin.ops.shapes import FLOAT_DTYPES, ceil_div

_MOST_K = 256


@triton.jit
def gated_gemv_kernel(
    gate_ptr, x_ptr, weight_ptr, out_ptr, N, K, weight_stride,
    ACTIVATION: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Take all of K in one step. The weights are loaded while the previous kernel still runs."""
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    offs_k = tl.arange(0, BLOCK_K)[None, :]
    weight_ptrs = weight_ptr + tl.minimum(offs_n, N - 1)[:, None].to(tl.int64) * weight_stride
    weights = tl.load(weight_ptrs + offs_k, offs_k < K, other=0.0, eviction_policy="evict_first")
    pdl_wait_and_trigger(USE_PDL)

    gate = tl.load(gate_ptr + offs_k, offs_k < K, other=0.0).to(tl.float32)  # [1, BLOCK_K]
    x = tl.load(x_ptr + offs_k, offs_k < K, other=0.0).to(tl.float32)
    gated = (activate(gate, ACTIVATION) * x).to(weights.dtype)  # as `gate_and_mul` rounds it
    acc = tl.sum(weights.to(tl.float32) * gated.to(tl.float32), axis=1)
    tl.store(out_ptr + offs_n, acc, offs_n < N)


@replaceable
def gated_linear(
    gate: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, activation: str
) -> torch.Tensor:
    """Compute (activation(gate) * x) @ weight.T, for gate and x of [M, K] and weight of [N, K].

    The two kernels before this call must not write `weight`. It calls `gate_and_mul` and `linear`,
    unless one row of a K up to 256 has a GEMV tile and the target has replaced neither.
    """
    check_tensor("gate", gate, (None, None), FLOAT_DTYPES, gate.device)
    check_tensor("x", x, tuple(gate.shape), (gate.dtype,), gate.device)
    check_tensor("weight", weight, (None, x.shape[1]), (x.dtype,), x.device)
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, not {activation!r}")
    runtime, (n, k) = runtime_for("x", x), weight.shape
    may_fuse = k <= _MOST_K and runtime.kernels.keys().isdisjoint(("gate_and_mul", "linear"))
    tile = small_m_tile(runtime, x, weight, NO_EPILOGUE, NO_NORM) if may_fuse else None
    if tile is None or tile.rows > 1:
        return linear(gate_and_mul(gate, x, activation), weight, settled_weight=True)
    out = x.new_empty((1, n))
    gated_gemv_kernel[(ceil_div(n, tile.columns),)](
        gate, x, weight, out, n, k, weight.stride(0),
        ACTIVATION=activation, BLOCK_N=tile.columns, BLOCK_K=triton.next_power_of_2(k),
        num_warps=tile.warps, **runtime.launch_options,
    )  # fmt: skip
    return out
