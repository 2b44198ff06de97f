"""The product for batch invariance: any number of rows, each summed in one order.

Every tile adds the depth front to back into one accumulator, so a row's bits do not depend on it.
"""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.activation import activate
from vllm_plugin.ops.dependent_launch import follow_previous_kernel
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import ProductShape, ceil_div

# Programs take this many tiles of the weight through all of x, so that those stay in L2.
_BAND = 8


@triton.jit
def _load_rows(row_ptrs, k, depth, EVEN: tl.constexpr):
    return tl.load(row_ptrs + k) if EVEN else tl.load(row_ptrs + k, k < depth, other=0.0)


@triton.jit(do_not_specialize=["num_rows"])
def any_rows_kernel(
    x_ptr, weight_ptr, bias_ptr, out_ptr, num_rows, num_outputs, depth,
    x_stride, weight_stride, out_stride,
    ACTIVATION: tl.constexpr, ADD: tl.constexpr, EVEN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """The grid is (tile of a band, rows, band). Indices past the end repeat the last one."""
    first_output = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * COLUMNS
    follow_previous_kernel(DEPENDENT)
    if first_output >= num_outputs:
        return

    output = first_output + tl.arange(0, COLUMNS)[:, None]
    row = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)[None, :]).to(tl.int64)
    weight_row, k = tl.minimum(output, num_outputs - 1).to(tl.int64), tl.arange(0, DEPTH)
    x_ptrs = x_ptr + tl.minimum(row, num_rows - 1) * x_stride
    total, up = tl.zeros([COLUMNS, ROWS], tl.float32), tl.zeros([COLUMNS, ROWS], tl.float32)
    for base in range(0, depth, DEPTH):
        x = _load_rows(x_ptrs, base + k[:, None], depth, EVEN)  # [DEPTH, ROWS]
        weight_ptrs = weight_ptr + weight_row * weight_stride
        weights = _load_rows(weight_ptrs, base + k[None, :], depth, EVEN)
        total = tl.dot(weights, x, total, input_precision="ieee")
        if ACTIVATION is not None:
            weight_ptrs = weight_ptr + (weight_row + num_outputs) * weight_stride
            weights = _load_rows(weight_ptrs, base + k[None, :], depth, EVEN)
            up = tl.dot(weights, x, up, input_precision="ieee")

    if bias_ptr is not None:
        total += tl.load(bias_ptr + weight_row).to(tl.float32)
    if ACTIVATION is not None:
        if bias_ptr is not None:
            up += tl.load(bias_ptr + num_outputs + weight_row).to(tl.float32)
        total = activate(total, ACTIVATION) * up
    out_ptrs = out_ptr + row * out_stride + output
    exists = (output < num_outputs) & (row < num_rows)
    if ADD:
        total += tl.load(out_ptrs, exists).to(tl.float32)
    tl.store(out_ptrs, total, exists)


def launch_invariant(
    runtime: Runtime,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    add: bool,
    out: torch.Tensor,
) -> None:
    (rows, outputs), depth = out.shape, x.shape[1]
    if not out.numel():
        return
    shape = ProductShape(weight.shape[0], depth, x.dtype, gated=activation is not None)
    tile = runtime.tiles.invariant_product(shape, rows, runtime.limits)
    across = ceil_div(outputs, tile.columns)
    any_rows_kernel[(min(across, _BAND), ceil_div(rows, tile.rows), ceil_div(across, _BAND))](
        x, weight, bias, out, rows, outputs, depth, x.stride(0), weight.stride(0), out.stride(0),
        ACTIVATION=activation, ADD=add, EVEN=depth % tile.depth == 0,
        ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth,
        num_warps=tile.warps, num_stages=tile.stages, **runtime.launch_options,
    )  # fmt: skip


def tiles_agree(runtime: Runtime, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether this chip's matrix unit gives a row the same bits in every tile. It waits for it."""
    generator = torch.Generator(device).manual_seed(0)
    x, weight = torch.randn(2, 300, 1024, generator=generator, device=device).to(dtype)
    firsts = []
    for rows in 16, 64, 300:
        out = x.new_empty((rows, 256), dtype=torch.float32)
        launch_invariant(runtime, x[:rows], weight[:256], None, None, False, out)
        firsts.append(out[:16])
    return all(torch.equal(firsts[0], other) for other in firsts[1:])
