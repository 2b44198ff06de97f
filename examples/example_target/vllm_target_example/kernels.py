"""A replacement for `vllm_plugin.ops.silu_and_mul`: one program a row."""

import torch
import triton
import triton.language as tl


@triton.jit
def _row_silu_kernel(x_ptr, out_ptr, x_stride, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        gate = tl.load(x_ptr + row * x_stride + column, column < WIDTH).to(tl.float32)
        up = tl.load(x_ptr + row * x_stride + WIDTH + column, column < WIDTH).to(tl.float32)
        tl.store(out_ptr + row * WIDTH + column, gate * tl.sigmoid(gate) * up, column < WIDTH)


def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    rows, width = x.flatten(0, -2) if x.ndim > 1 else x[None], x.shape[-1] // 2
    out = x.new_empty((*x.shape[:-1], width))
    _row_silu_kernel[(len(rows),)](rows, out, rows.stride(0), WIDTH=width, COLUMNS=1024)
    return out
