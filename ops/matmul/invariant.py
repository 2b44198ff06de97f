"""The batch-invariant matmul, for any M.

Every tile sums K front to back into one accumulator, so a row's bits do not depend on the tile.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from vllm_plugin.ops.matmul.epilogue import (
    NO_EPILOGUE,
    Epilogue,
    add_bias,
    add_residual,
    gated_activation,
)
from vllm_plugin.ops.pdl import pdl_wait_and_trigger
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import ProductShape, ceil_div

# Grouped launch order: this many tiles of the weight meet all of x together, and so stay in L2.
_GROUP_N = 8


@triton.jit
def _load_tile(
    matrix, first_row, k_start, K, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr
):
    """Load [ROWS, BLOCK_K]. Rows past the end are zeros with TMA, and otherwise repeat the last."""
    source, stride, num_rows = matrix
    if isinstance(source, tl.tensor):
        row = tl.minimum(first_row + tl.arange(0, ROWS)[:, None], num_rows - 1).to(tl.int64)
        offs_k = k_start + tl.arange(0, BLOCK_K)[None, :]
        ptrs = source + row * stride + offs_k
        tile = tl.load(ptrs) if EVEN_K else tl.load(ptrs, offs_k < K, other=0.0)
    else:
        tile = source.load([first_row, k_start])
    return tile


@triton.jit(do_not_specialize=["M"])
def invariant_matmul_kernel(
    x_source, weight_source, bias_ptr, out_ptr, M, N, K,
    x_stride, weight_stride, out_stride,
    ACTIVATION: tl.constexpr, ADD: tl.constexpr, EVEN_K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Compute one tile of the result. The grid is (N tile within a group, M tile, group).

    A source is a pointer or a TMA descriptor.
    """
    n_start = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * BLOCK_N
    pdl_wait_and_trigger(USE_PDL)
    if n_start >= N:
        return

    m_start = tl.program_id(1) * BLOCK_M
    inputs = x_source, x_stride, M
    weight = weight_source, weight_stride, N * (1 if ACTIVATION is None else 2)
    acc, up = tl.zeros([BLOCK_N, BLOCK_M], tl.float32), tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for k_start in range(0, K, BLOCK_K):
        x = _load_tile(inputs, m_start, k_start, K, BLOCK_M, BLOCK_K, EVEN_K)
        weights = _load_tile(weight, n_start, k_start, K, BLOCK_N, BLOCK_K, EVEN_K)
        if ACTIVATION is not None:
            up_weights = _load_tile(weight, N + n_start, k_start, K, BLOCK_N, BLOCK_K, EVEN_K)
        acc = tl.dot(weights, tl.trans(x), acc, input_precision="ieee")
        if ACTIVATION is not None:
            up = tl.dot(up_weights, tl.trans(x), up, input_precision="ieee")

    offs_n = n_start + tl.arange(0, BLOCK_N)[:, None]
    offs_m = (m_start + tl.arange(0, BLOCK_M)[None, :]).to(tl.int64)
    weight_row = tl.minimum(offs_n, N - 1)
    acc = add_bias(acc, bias_ptr, weight_row)
    if ACTIVATION is not None:
        if bias_ptr is not None:
            up = add_bias(up, bias_ptr + N, weight_row)
        acc = gated_activation(acc, up, ACTIVATION)
    out_ptrs = out_ptr + offs_m * out_stride + offs_n
    mask = (offs_n < N) & (offs_m < M)
    tl.store(out_ptrs, add_residual(acc, out_ptrs, mask, ADD), mask)


def _source(matrix: torch.Tensor, block_rows: int, block_k: int) -> torch.Tensor | TensorDescriptor:
    """Make a TMA descriptor, or return the matrix itself if it is not aligned for TMA."""
    stride = matrix.stride(0) * matrix.element_size()
    if (matrix.data_ptr() | stride) % 16 or not (stride and matrix.numel()):
        return matrix
    return TensorDescriptor.from_tensor(matrix, [block_rows, block_k])


def launch_invariant(
    runtime: Runtime,
    x: torch.Tensor,
    weight: torch.Tensor,
    epilogue: Epilogue,
    out: torch.Tensor,
) -> None:
    """Launch the batch-invariant matmul, which writes `out`. A residual must be `out` itself."""
    (m, n), k = out.shape, x.shape[1]
    if not out.numel():
        return
    bias, activation, add = epilogue.bias, epilogue.activation, epilogue.residual is not None
    shape = ProductShape(weight.shape[0], k, x.dtype, gated=activation is not None)
    tile = runtime.tiles.invariant_product(shape, m, runtime.limits)
    sources = x, weight
    if tile.descriptors and runtime.limits.arch == "sm_90":
        sources = _source(x, tile.rows, tile.depth), _source(weight, tile.columns, tile.depth)
    n_tiles = ceil_div(n, tile.columns)
    grid = min(n_tiles, _GROUP_N), ceil_div(m, tile.rows), ceil_div(n_tiles, _GROUP_N)
    invariant_matmul_kernel[grid](
        *sources, bias, out, m, n, k, x.stride(0), weight.stride(0), out.stride(0),
        ACTIVATION=activation, ADD=add, EVEN_K=k % tile.depth == 0,
        BLOCK_M=tile.rows, BLOCK_N=tile.columns, BLOCK_K=tile.depth,
        num_warps=tile.warps, num_stages=tile.stages, **runtime.launch_options,
    )  # fmt: skip


def tiles_agree(runtime: Runtime, dtype: torch.dtype, device: torch.device) -> bool:
    """Check that this chip's tensor cores give a row the same bits in every tile. It syncs."""
    generator = torch.Generator(device).manual_seed(0)
    n = 32 * runtime.limits.multiprocessors  # At this N, the Ms below take every tile.
    both = torch.randn(1024 + n, 512, generator=generator, device=device).to(dtype)
    x, weight = both.split([1024, n])
    firsts = []
    for m in 16, 128, 256, 512, 1024:
        out = x.new_empty((m, n), dtype=torch.float32)
        launch_invariant(runtime, x[:m], weight, NO_EPILOGUE, out)
        firsts.append(out[:16])
    return all(torch.equal(firsts[0], other) for other in firsts[1:])
