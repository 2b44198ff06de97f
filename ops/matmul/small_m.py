"""Two kernels for activation(norm(x) @ weight.T + bias): one for a single row, one for a few.

A program takes COLUMNS rows of the weight over their whole depth, so no sum crosses programs. The
norm's divisor is the same along a row of x, so it is applied to the product, and x is read once.
Under a gated activation, a program's weight rows are gates and their partners in turn.
"""

import triton
import triton.language as tl

from vllm_plugin.ops.activation.kernels import activate
from vllm_plugin.ops.pdl import follow_previous_kernel, prefetch_to_l2


@triton.jit
def _weight_rows(index, num_outputs, ACTIVATION: tl.constexpr, COLUMNS: tl.constexpr):
    """Past the last output they repeat it, which spares the loads a mask."""
    row = tl.program_id(0) * COLUMNS + index
    if ACTIVATION is None:
        row = tl.minimum(row, num_outputs - 1)
    else:
        row = tl.minimum(row // 2, num_outputs - 1) + index % 2 * num_outputs
    return row.to(tl.int64)


@triton.jit
def _load_along_depth(ptrs, k, depth, EVEN: tl.constexpr, POLICY: tl.constexpr):
    if EVEN:
        values = tl.load(ptrs + k, eviction_policy=POLICY)
    else:
        values = tl.load(ptrs + k, k < depth, other=0.0, eviction_policy=POLICY)
    return values


@triton.jit
def _output_pointers(out_ptr, out_stride, num_rows, num_outputs, ROWS, OUTPUTS: tl.constexpr):
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    row = tl.arange(0, ROWS)[None, :]
    out_ptrs = out_ptr + row.to(tl.int64) * out_stride + output  # [OUTPUTS, ROWS]
    return out_ptrs, (output < num_outputs) & (row < num_rows)


@triton.jit
def _bias_and_gate(total, bias_ptr, weight_row, ACTIVATION: tl.constexpr):
    if bias_ptr is not None:
        total += tl.load(bias_ptr + weight_row).to(tl.float32)
    if ACTIVATION is not None:
        pairs = tl.reshape(total, [total.shape[0] // 2, 2, total.shape[1]])
        gate, up = tl.split(tl.permute(pairs, [0, 2, 1]))
        total = activate(gate, ACTIVATION) * up
    return total


@triton.jit
def one_row_kernel(
    x_ptr, weight_ptr, bias_ptr, norm_ptr, out_ptr, num_outputs, depth, weight_stride, eps,
    NORM_OFFSET: tl.constexpr, ACTIVATION: tl.constexpr, ADD: tl.constexpr, EVEN: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SETTLED: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """Plain multiply-adds. Each turn loads the next turn's weights, and the first are loaded while
    the previous kernel still runs, if they are SETTLED."""
    weight_row = _weight_rows(tl.arange(0, COLUMNS)[:, None], num_outputs, ACTIVATION, COLUMNS)
    weight_ptrs, k = weight_ptr + weight_row * weight_stride, tl.arange(0, DEPTH)[None, :]
    if not SETTLED:
        follow_previous_kernel(DEPENDENT)
    weights = _load_along_depth(weight_ptrs, k, depth, EVEN, "evict_first")  # [COLUMNS, DEPTH]
    if SETTLED:
        follow_previous_kernel(DEPENDENT)

    OUTPUTS: tl.constexpr = COLUMNS if ACTIVATION is None else COLUMNS // 2
    out_ptrs, exists = _output_pointers(out_ptr, 0, 1, num_outputs, 1, OUTPUTS)
    if ADD:
        addend = tl.load(out_ptrs, exists)
    sums, squares = tl.zeros([COLUMNS, DEPTH], tl.float32), tl.zeros([1, DEPTH], tl.float32)
    for base in range(0, depth, DEPTH):
        x = _load_along_depth(x_ptr, base + k, depth, EVEN, "").to(tl.float32)
        if norm_ptr is not None:
            scale = _load_along_depth(norm_ptr, base + k, depth, EVEN, "").to(tl.float32)
        following = _load_along_depth(weight_ptrs, base + DEPTH + k, depth, False, "evict_first")
        if norm_ptr is not None:
            squares += x * x
            x *= scale + NORM_OFFSET
        sums += weights.to(tl.float32) * x
        weights = following

    total = tl.sum(sums, axis=1, keep_dims=True)
    if norm_ptr is not None:
        total *= tl.rsqrt(tl.sum(squares) / depth + eps)
    total = _bias_and_gate(total, bias_ptr, weight_row, ACTIVATION)
    if ADD:
        total += addend.to(tl.float32)
    tl.store(out_ptrs, total, exists)


@triton.jit(do_not_specialize=["num_rows", "prefetch_bytes"])
def few_rows_kernel(
    x_ptr, weight_ptr, bias_ptr, norm_ptr, out_ptr, num_outputs, depth, weight_stride, eps,
    num_rows, x_stride, out_stride, prefetch_bytes,
    NORM_OFFSET: tl.constexpr, ACTIVATION: tl.constexpr, ADD: tl.constexpr, EVEN: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
    THREADS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """The weight is the matrix unit's left operand, since its right one can be as narrow as 8.

    A tile too small to give each warp a part is cut along its depth instead, into LANES.
    """
    if DEPENDENT:
        thread = tl.arange(0, THREADS)
        starts = weight_ptr + _weight_rows(thread, num_outputs, ACTIVATION, COLUMNS) * weight_stride
        prefetch_to_l2(starts, tl.where(thread < COLUMNS, prefetch_bytes, 0))
    follow_previous_kernel(DEPENDENT)

    weight_row = _weight_rows(tl.arange(0, COLUMNS)[:, None], num_outputs, ACTIVATION, COLUMNS)
    row = tl.arange(0, ROWS)[None, :]
    weight_k, x_k = tl.arange(0, DEPTH // LANES)[None, :], tl.arange(0, DEPTH // LANES)[:, None]
    total = tl.zeros([COLUMNS, ROWS], tl.float32)
    if LANES > 1:
        lane = tl.arange(0, LANES)[:, None, None] * (DEPTH // LANES)
        weight_k, x_k = lane + weight_k, lane + x_k
        total = tl.zeros([LANES, COLUMNS, ROWS], tl.float32)
    weight_ptrs = weight_ptr + weight_row * weight_stride
    x_ptrs = x_ptr + row.to(tl.int64) * x_stride
    squares = (x_k + row).to(tl.float32) * 0.0
    for base in range(0, depth, DEPTH):
        weights = _load_along_depth(weight_ptrs, base + weight_k, depth, EVEN, "evict_first")
        in_x = row < num_rows if EVEN else (row < num_rows) & (base + x_k < depth)
        x = tl.load(x_ptrs + (base + x_k), in_x, other=0.0)  # [DEPTH, ROWS]
        if norm_ptr is not None:
            x = x.to(tl.float32)
            squares += x * x
            scale = _load_along_depth(norm_ptr, base + x_k, depth, EVEN, "").to(tl.float32)
            x = (x * (scale + NORM_OFFSET)).to(weights.dtype)
        total = tl.dot(weights, x, total, input_precision="ieee")

    if LANES > 1:
        total, squares = tl.sum(total, axis=0), tl.sum(squares, axis=0)
    if norm_ptr is not None:
        total *= tl.rsqrt(tl.sum(squares, axis=0, keep_dims=True) / depth + eps)
    total = _bias_and_gate(total, bias_ptr, weight_row, ACTIVATION)
    OUTPUTS: tl.constexpr = COLUMNS if ACTIVATION is None else COLUMNS // 2
    out_ptrs, exists = _output_pointers(out_ptr, out_stride, num_rows, num_outputs, ROWS, OUTPUTS)
    if ADD:
        total += tl.load(out_ptrs, exists).to(tl.float32)
    tl.store(out_ptrs, total, exists)
