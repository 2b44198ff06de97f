"""Rounding a product's input to FP8, together with the norm before it."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.dependent_launch import follow_previous_kernel
from vllm_plugin.ops.fp8 import scale_to_fit, to_codes
from vllm_plugin.ops.products.linear import InputNorm
from vllm_plugin.ops.quantised.weights import count_groups
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import FP8, ceil_div


@dataclass(frozen=True)
class RoundedRows:
    """A product's input, which the kernel before it has rounded already."""

    codes: torch.Tensor  # FP8, with spare rows up to a whole tile
    scales: torch.Tensor  # fp32, for each 128 inputs of a row
    dtype: torch.dtype  # the model's

    def __len__(self) -> int:
        return len(self.scales)


AnyRows = torch.Tensor | RoundedRows


def as_written(out: AnyRows) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Where a kernel stores its result, and the scales if it rounds."""
    if isinstance(out, RoundedRows):
        return out.codes.view(torch.uint8), out.scales
    return out, None


@triton.jit(do_not_specialize=["num_rows"])
def _round_inputs_kernel(
    x_ptr, norm_ptr, codes_ptr, scales_ptr, num_rows, x_stride, eps,
    DEPTH: tl.constexpr, GROUPS: tl.constexpr, NORM_OFFSET: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr,
    DEPENDENT: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    group = tl.arange(0, COLUMNS // GROUP)[None, :, None]
    column = group * GROUP + tl.arange(0, GROUP)[None, None, :]
    mask = (row < num_rows) & (column < DEPTH)
    follow_previous_kernel(DEPENDENT)

    x = tl.load(x_ptr + row * x_stride + column, mask, other=0.0).to(tl.float32)
    if norm_ptr is not None:
        squares = tl.sum(tl.sum(x * x, axis=2, keep_dims=True), axis=1, keep_dims=True)
        gain = tl.load(norm_ptr + column, column < DEPTH, other=0.0).to(tl.float32)
        x *= tl.rsqrt(squares / DEPTH + eps) * (gain + NORM_OFFSET)
    scale = scale_to_fit(tl.max(tl.abs(x), axis=2, keep_dims=True))
    tl.store(scales_ptr + row * GROUPS + group, scale, (row < num_rows) & (group < GROUPS))
    tl.store(codes_ptr + row * DEPTH + column, to_codes(x, scale), mask)


def round_inputs(
    runtime: Runtime, x: torch.Tensor, group: int, norm: InputNorm, height: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """FP8 codes, and an fp32 scale for each `group` inputs of a row; 0 is the whole row.

    Up to `height`, the codes have further rows that are not written.
    """
    rows, depth = x.shape
    codes = x.new_empty((max(rows, height), depth), dtype=FP8).view(torch.uint8)
    scales = x.new_empty((rows, count_groups(depth, group)), dtype=torch.float32)
    tile = runtime.tiles.rows(depth, rows, runtime.limits, whole=True)
    warps = min(tile.warps, max(4, tile.columns // 1024))  # tuned on an H200
    _round_inputs_kernel[(ceil_div(rows, tile.rows),)](
        x, norm.weight, codes, scales, rows, x.stride(0), norm.eps,
        DEPTH=depth, GROUPS=scales.shape[1], NORM_OFFSET=norm.offset,
        ROWS=tile.rows, COLUMNS=tile.columns, GROUP=group or tile.columns,
        num_warps=warps, **runtime.launch_options,
    )  # fmt: skip
    return codes.view(FP8), scales
