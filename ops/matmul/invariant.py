"""The product for batch invariance: any number of rows, each summed in one order.

Every tile adds the depth front to back into one accumulator, so a row's bits do not depend on it.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from vllm_plugin.ops.activation.kernels import activate
from vllm_plugin.ops.pdl import follow_previous_kernel
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import ProductShape, ceil_div

# Programs take this many tiles of the weight through all of x, so that those stay in L2.
_BAND = 8


@triton.jit
def _load_tile(
    matrix, first_row, base, depth, ROWS: tl.constexpr, DEPTH: tl.constexpr, EVEN: tl.constexpr
):
    """[ROWS, DEPTH]. Rows past the end are zeros from a descriptor, or else repeat the last."""
    source, stride, num_rows = matrix
    if isinstance(source, tl.tensor):
        row = tl.minimum(first_row + tl.arange(0, ROWS)[:, None], num_rows - 1).to(tl.int64)
        k = base + tl.arange(0, DEPTH)[None, :]
        ptrs = source + row * stride + k
        tile = tl.load(ptrs) if EVEN else tl.load(ptrs, k < depth, other=0.0)
    else:
        tile = source.load([first_row, base])
    return tile


@triton.jit(do_not_specialize=["num_rows"])
def any_rows_kernel(
    x_source, weight_source, bias_ptr, out_ptr, num_rows, num_outputs, depth,
    x_stride, weight_stride, out_stride,
    ACTIVATION: tl.constexpr, ADD: tl.constexpr, EVEN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """The grid is (tile of a band, rows, band). A source is a pointer or a tensor descriptor."""
    first_output = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * COLUMNS
    follow_previous_kernel(DEPENDENT)
    if first_output >= num_outputs:
        return

    first_row = tl.program_id(1) * ROWS
    inputs = x_source, x_stride, num_rows
    weight = weight_source, weight_stride, num_outputs * (1 if ACTIVATION is None else 2)
    total, up = tl.zeros([COLUMNS, ROWS], tl.float32), tl.zeros([COLUMNS, ROWS], tl.float32)
    for base in range(0, depth, DEPTH):
        x = _load_tile(inputs, first_row, base, depth, ROWS, DEPTH, EVEN)
        weights = _load_tile(weight, first_output, base, depth, COLUMNS, DEPTH, EVEN)
        if ACTIVATION is not None:
            ups = _load_tile(weight, num_outputs + first_output, base, depth, COLUMNS, DEPTH, EVEN)
        total = tl.dot(weights, tl.trans(x), total, input_precision="ieee")
        if ACTIVATION is not None:
            up = tl.dot(ups, tl.trans(x), up, input_precision="ieee")

    output = first_output + tl.arange(0, COLUMNS)[:, None]
    row = (first_row + tl.arange(0, ROWS)[None, :]).to(tl.int64)
    weight_row = tl.minimum(output, num_outputs - 1)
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


def _source(matrix: torch.Tensor, rows: int, depth: int) -> torch.Tensor | TensorDescriptor:
    """A descriptor for the tensor copy engine, unless the matrix is not aligned for it."""
    stride = matrix.stride(0) * matrix.element_size()
    if (matrix.data_ptr() | stride) % 16 or not (stride and matrix.numel()):
        return matrix
    return TensorDescriptor.from_tensor(matrix, [rows, depth])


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
    sources = x, weight
    if tile.descriptors and runtime.limits.arch == "sm_90":
        sources = _source(x, tile.rows, tile.depth), _source(weight, tile.columns, tile.depth)
    across = ceil_div(outputs, tile.columns)
    any_rows_kernel[(min(across, _BAND), ceil_div(rows, tile.rows), ceil_div(across, _BAND))](
        *sources, bias, out, rows, outputs, depth, x.stride(0), weight.stride(0), out.stride(0),
        ACTIVATION=activation, ADD=add, EVEN=depth % tile.depth == 0,
        ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth,
        num_warps=tile.warps, num_stages=tile.stages, **runtime.launch_options,
    )  # fmt: skip


def tiles_agree(runtime: Runtime, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether this chip's matrix unit gives a row the same bits in every tile. It waits for it."""
    generator = torch.Generator(device).manual_seed(0)
    outputs = 32 * runtime.limits.multiprocessors  # At this width, these rows take every tile.
    both = torch.randn(1024 + outputs, 512, generator=generator, device=device).to(dtype)
    x, weight = both.split([1024, outputs])
    firsts = []
    for rows in 16, 128, 256, 512, 1024:
        out = x.new_empty((rows, outputs), dtype=torch.float32)
        launch_invariant(runtime, x[:rows], weight, None, None, False, out)
        firsts.append(out[:16])
    return all(torch.equal(firsts[0], other) for other in firsts[1:])
