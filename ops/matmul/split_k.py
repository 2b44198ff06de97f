"""The second kernel of a split-K matmul on a plain weight: the sum, the bias and the residual.

It needs no semaphores, which matmuls on different streams could not share.
"""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.matmul.epilogue import Epilogue, add_bias, add_residual
from vllm_plugin.ops.pdl import pdl_wait_and_trigger
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import ceil_div

_BLOCK_N = 1024


@triton.jit
def _reduce_splits_kernel(
    partials_ptr, bias_ptr, out_ptr, N, out_stride,
    SPLITS: tl.constexpr, ADD: tl.constexpr, BLOCK_N: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    row, offs_n = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    out_ptrs, mask = out_ptr + row * out_stride + offs_n, offs_n < N
    pdl_wait_and_trigger(USE_PDL)

    acc = add_residual(tl.zeros([BLOCK_N], tl.float32), out_ptrs, mask, ADD)
    for split in tl.static_range(SPLITS):
        acc += tl.load(partials_ptr + (row * SPLITS + split) * N + offs_n, mask)
    tl.store(out_ptrs, add_bias(acc, bias_ptr, tl.minimum(offs_n, N - 1)), mask)


def reduce_splits(
    runtime: Runtime, partials: torch.Tensor, epilogue: Epilogue, out: torch.Tensor
) -> None:
    """Sum fp32 `partials` of [M, splits, N] into `out`, through an epilogue that does not gate."""
    m, splits, n = partials.shape
    _reduce_splits_kernel[(ceil_div(n, _BLOCK_N), m)](
        partials, epilogue.bias, out, n, out.stride(0),
        SPLITS=splits, ADD=epilogue.residual is not None, BLOCK_N=_BLOCK_N, num_warps=4,
        **runtime.launch_options,
    )  # fmt: skip
