"""The GEMV and small-M kernels for activation(norm(x) @ weight.T + bias), on plain weights.

A program takes BLOCK_N rows of the weight over all of K. The RMS norm's divisor is the same along a
row of x, so it is applied to the accumulator, and x is read once. Under a gated activation, a
program's weight rows alternate between gate and up.

Every program reads x from L2, so a small N cannot be cut into ever narrower tiles. A tile may split
K instead, wherever there is neither a norm nor a gate.

With `lora`, the kernel before is LoRA's shrink, whose result only the epilogue needs. It too leaves
out the norm's divisor.
"""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.lora.epilogue import NO_EXPANSION, Expansion, expand, expand_one, token_slots
from vllm_plugin.ops.matmul.epilogue import NO_EPILOGUE, Epilogue, add_residual, bias_and_gate
from vllm_plugin.ops.matmul.input_norm import InputNorm
from vllm_plugin.ops.matmul.split_k import reduce_splits
from vllm_plugin.ops.matmul.tiles import ProductTile
from vllm_plugin.ops.pdl import pdl_run_beside, pdl_wait, pdl_wait_and_trigger, prefetch_to_l2
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import ceil_div


@triton.jit
def _weight_rows(index, N, ACTIVATION: tl.constexpr, BLOCK_N: tl.constexpr):
    """Map a tile's indices as `weight_rows` does with a RUN of 1, in one register less."""
    row = tl.program_id(0) * BLOCK_N + index
    if ACTIVATION is None:
        row = tl.minimum(row, N - 1)
    else:
        row = tl.minimum(row // 2, N - 1) + index % 2 * N
    return row.to(tl.int64)


@triton.jit
def _load_along_k(ptrs, offs_k, K, EVEN_K: tl.constexpr, POLICY: tl.constexpr):
    if EVEN_K:
        values = tl.load(ptrs + offs_k, eviction_policy=POLICY)
    else:
        values = tl.load(ptrs + offs_k, offs_k < K, other=0.0, eviction_policy=POLICY)
    return values


@triton.jit
def _output_pointers(out_ptr, out_stride, M, N, BLOCK_M, OUT_N: tl.constexpr):
    offs_n = tl.program_id(0) * OUT_N + tl.arange(0, OUT_N)[:, None]
    offs_m = tl.arange(0, BLOCK_M)[None, :]
    out_ptrs = out_ptr + offs_m.to(tl.int64) * out_stride + offs_n  # [OUT_N, BLOCK_M]
    return out_ptrs, (offs_n < N) & (offs_m < M)


@triton.jit
def _wait_for_x(lora, USE_PDL: tl.constexpr):
    if lora is None:
        pdl_wait_and_trigger(USE_PDL)
    else:
        pdl_run_beside(USE_PDL)


@triton.jit
def gemv_kernel(
    x_ptr, weight_ptr, bias_ptr, norm_ptr, out_ptr, N, K, weight_stride, eps, lora,
    RANK: tl.constexpr, SPLITS: tl.constexpr,
    NORM_OFFSET: tl.constexpr, ACTIVATION: tl.constexpr, ADD: tl.constexpr, EVEN_K: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SETTLED: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Multiply one row of x by plain multiply-adds, without tensor cores.

    Each K step loads the next step's weights. If they are SETTLED, the first are loaded while the
    previous kernel still runs.
    """
    weight_row = _weight_rows(tl.arange(0, BLOCK_N)[:, None], N, ACTIVATION, BLOCK_N)
    weight_ptrs, offs_k = weight_ptr + weight_row * weight_stride, tl.arange(0, BLOCK_K)[None, :]
    if not SETTLED:
        _wait_for_x(lora, USE_PDL)
    weights = _load_along_k(weight_ptrs, offs_k, K, EVEN_K, "evict_first")  # [BLOCK_N, BLOCK_K]
    if SETTLED:
        _wait_for_x(lora, USE_PDL)
    if lora is not None:
        slot = token_slots(lora, 0, True)

    OUT_N: tl.constexpr = BLOCK_N if ACTIVATION is None else BLOCK_N // 2
    out_ptrs, mask = _output_pointers(out_ptr, 0, 1, N, 1, OUT_N)
    if ADD:
        residual = tl.load(out_ptrs, mask)
    sums, squares = tl.zeros([BLOCK_N, BLOCK_K], tl.float32), tl.zeros([1, BLOCK_K], tl.float32)
    for k_start in range(0, K, BLOCK_K):
        x = _load_along_k(x_ptr, k_start + offs_k, K, EVEN_K, "").to(tl.float32)
        if norm_ptr is not None:
            norm_weight = _load_along_k(norm_ptr, k_start + offs_k, K, EVEN_K, "").to(tl.float32)
        next_weights = _load_along_k(
            weight_ptrs, k_start + BLOCK_K + offs_k, K, False, "evict_first"
        )
        if norm_ptr is not None:
            squares += x * x
            x *= norm_weight + NORM_OFFSET
        sums += weights.to(tl.float32) * x
        weights = next_weights

    acc = tl.sum(sums, axis=1, keep_dims=True)
    if lora is not None:
        pdl_wait(USE_PDL)
        acc = expand_one(acc, lora, slot, weight_row, RANK, SPLITS)
    if norm_ptr is not None:
        acc *= tl.rsqrt(tl.sum(squares) / K + eps)
    acc = bias_and_gate(acc, bias_ptr, weight_row, ACTIVATION, 1)
    if ADD:
        acc += residual.to(tl.float32)
    tl.store(out_ptrs, acc, mask)


@triton.jit(do_not_specialize=["M", "prefetch_bytes"])
def small_m_kernel(
    x_ptr, weight_ptr, bias_ptr, norm_ptr, out_ptr, N, K, weight_stride, eps, lora,
    M, x_stride, out_stride, prefetch_bytes, split_k, RANK: tl.constexpr, SPLITS: tl.constexpr,
    NORM_OFFSET: tl.constexpr, ACTIVATION: tl.constexpr, ADD: tl.constexpr, EVEN_K: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr, K_SLICES: tl.constexpr,
    THREADS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Multiply up to BLOCK_M rows of x on tensor cores.

    The weight is the MMA's left operand, since the right one can be as narrow as 8. A tile too
    small to give each warp a part is cut along K instead, into K_SLICES.

    With `split_k`, a program takes that much of K, and the output is [M, splits, N].
    """
    if split_k is not None:
        first_k = tl.program_id(1) * split_k
        x_ptr, weight_ptr = x_ptr + first_k, weight_ptr + first_k
        out_ptr, K = out_ptr + tl.program_id(1) * N, tl.minimum(split_k, K - first_k)
        row_bytes = K * (x_ptr.dtype.element_ty.primitive_bitwidth // 8)
        prefetch_bytes = tl.minimum(prefetch_bytes, row_bytes // 16 * 16)
    if USE_PDL:
        thread = tl.arange(0, THREADS)
        starts = weight_ptr + _weight_rows(thread, N, ACTIVATION, BLOCK_N) * weight_stride
        prefetch_to_l2(starts, tl.where(thread < BLOCK_N, prefetch_bytes, 0))
    _wait_for_x(lora, USE_PDL)

    weight_row = _weight_rows(tl.arange(0, BLOCK_N)[:, None], N, ACTIVATION, BLOCK_N)
    offs_m = tl.arange(0, BLOCK_M)[None, :]
    if lora is not None:
        slots = token_slots(lora, offs_m, (offs_m < M) & (tl.program_id(1) == 0))
    weight_k = tl.arange(0, BLOCK_K // K_SLICES)[None, :]
    x_k = tl.arange(0, BLOCK_K // K_SLICES)[:, None]
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    if K_SLICES > 1:
        slice_start = tl.arange(0, K_SLICES)[:, None, None] * (BLOCK_K // K_SLICES)
        weight_k, x_k = slice_start + weight_k, slice_start + x_k
        acc = tl.zeros([K_SLICES, BLOCK_N, BLOCK_M], tl.float32)
    weight_ptrs = weight_ptr + weight_row * weight_stride
    x_ptrs = x_ptr + offs_m.to(tl.int64) * x_stride
    squares = (x_k + offs_m).to(tl.float32) * 0.0
    for k_start in range(0, K, BLOCK_K):
        weights = _load_along_k(weight_ptrs, k_start + weight_k, K, EVEN_K, "evict_first")
        in_x = offs_m < M if EVEN_K else (offs_m < M) & (k_start + x_k < K)
        x = tl.load(x_ptrs + (k_start + x_k), in_x, other=0.0)  # [BLOCK_K, BLOCK_M]
        if norm_ptr is not None:
            x = x.to(tl.float32)
            squares += x * x
            norm_weight = _load_along_k(norm_ptr, k_start + x_k, K, EVEN_K, "").to(tl.float32)
            x = (x * (norm_weight + NORM_OFFSET)).to(weights.dtype)
        acc = tl.dot(weights, x, acc, input_precision="ieee")

    if K_SLICES > 1:
        acc, squares = tl.sum(acc, axis=0), tl.sum(squares, axis=0)
    if lora is not None:
        pdl_wait(USE_PDL)
        PARTS: tl.constexpr = 1 if ACTIVATION is None else 2
        acc = expand(acc, lora, slots, 0, weight_row, offs_m, M, RANK, SPLITS, PARTS, True)
    if norm_ptr is not None:
        acc *= tl.rsqrt(tl.sum(squares, axis=0, keep_dims=True) / K + eps)
    acc = bias_and_gate(acc, bias_ptr, weight_row, ACTIVATION, 1)
    OUT_N: tl.constexpr = BLOCK_N if ACTIVATION is None else BLOCK_N // 2
    out_ptrs, mask = _output_pointers(out_ptr, out_stride, M, N, BLOCK_M, OUT_N)
    tl.store(out_ptrs, add_residual(acc, out_ptrs, mask, ADD), mask)


def launch_small_m(
    runtime: Runtime,
    tile: ProductTile,
    x: torch.Tensor,
    weight: torch.Tensor,
    epilogue: Epilogue,
    norm: InputNorm,
    out: torch.Tensor,
    settled: bool,
    expansion: Expansion = NO_EXPANSION,
) -> None:
    """Launch the GEMV kernel or the small-M kernel, whichever the tile is for.

    With an `expansion`, the last launch must have been its shrink.
    """
    (m, k), n, size = x.shape, out.shape[1], x.element_size()
    may_split = tile.rows > 1 and epilogue.activation is None and norm.weight is None
    split_k = tile.depth * ceil_div(k, tile.depth * tile.splits) if may_split else k
    grid = ceil_div(weight.shape[0], tile.columns), ceil_div(k, split_k)
    is_split = grid[1] > 1
    target = x.new_empty((m, grid[1], n), dtype=torch.float32) if is_split else out
    fused = NO_EPILOGUE if is_split else epilogue
    shared = (x, weight, fused.bias, norm.weight, target, n, k, weight.stride(0), norm.eps)
    options = {
        "RANK": expansion.rank, "SPLITS": expansion.splits,
        "NORM_OFFSET": norm.offset, "ACTIVATION": fused.activation,
        "ADD": fused.residual is not None,
        "EVEN_K": k % tile.depth == 0, "BLOCK_N": tile.columns, "BLOCK_K": tile.depth,
        "num_warps": tile.warps, "num_stages": tile.stages, **runtime.launch_options,
    }  # fmt: skip
    if tile.rows == 1:
        gemv_kernel[grid](*shared, expansion.lora, SETTLED=settled, **options)
        return
    aligned = not (weight.data_ptr() | weight.stride(0) * size) % 16
    prefetch_bytes = min(tile.prefetch, k) * size // 16 * 16 if aligned else 0
    small_m_kernel[grid](
        *shared, expansion.lora, m, x.stride(0), target.stride(0), prefetch_bytes,
        split_k if is_split else None,
        BLOCK_M=tile.rows, K_SLICES=tile.lanes, THREADS=max(32 * tile.warps, tile.columns),
        **options,
    )  # fmt: skip
    if is_split:
        reduce_splits(runtime, target, epilogue, out)
