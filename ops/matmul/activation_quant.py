"""Rounding a product's input to FP8, together with the norm or the activation before it."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.activation.kernels import activate
from vllm_plugin.ops.fp8 import scale_to_fit, to_codes
from vllm_plugin.ops.matmul.linear import InputNorm
from vllm_plugin.ops.pdl import follow_previous_kernel
from vllm_plugin.ops.quantised.weights import CHUNK, QuantisedWeight, count_groups
from vllm_plugin.ops.runtime import runtime_for
from vllm_plugin.ops.shapes import FP8, ceil_div

NO_NORM = InputNorm()
_TALLEST_TILE = 256


@dataclass(frozen=True)
class RoundedRows:
    """A product's input, which the kernel before it has rounded already."""

    codes: torch.Tensor  # FP8. TMA is slow to make up rows, so a last tile has unwritten ones.
    scales: torch.Tensor  # fp32, for each `group` inputs of a row
    group: int  # a multiple of 128, or 0 for the whole row
    dtype: torch.dtype  # the model's

    def __len__(self) -> int:
        return len(self.scales)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def by_head(self, heads: int) -> torch.Tensor:
        return self.codes[: len(self)].unflatten(1, (heads, -1))

    def chunks_in_a_scale(self, weight: QuantisedWeight) -> int:
        """0 where the product can leave both operands' scales until after its sum."""
        if self.scales.shape[1] > 1:
            return self.group // CHUNK
        return ceil_div(weight.depth, CHUNK) if weight.group else 0


AnyRows = torch.Tensor | RoundedRows


def room_to_round_into(like: AnyRows, rows: int, depth: int, group: int = CHUNK) -> RoundedRows:
    height = ceil_div(rows, _TALLEST_TILE) * _TALLEST_TILE
    codes = torch.empty((height, depth), dtype=FP8, device=like.device)
    scales = codes.new_empty((rows, count_groups(depth, group)), dtype=torch.float32)
    return RoundedRows(codes, scales, group, like.dtype)


def as_written(out: AnyRows) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Where a kernel stores its result, and the scales if it rounds."""
    if isinstance(out, RoundedRows):
        return out.codes.view(torch.uint8), out.scales
    return out, None


@triton.jit(do_not_specialize=["num_rows"])
def _round_inputs_kernel(
    x_ptr, norm_ptr, bias_ptr, unrounded_ptr, codes_ptr, scales_ptr, num_rows, x_stride, eps,
    DEPTH: tl.constexpr, GROUPS: tl.constexpr, NORM_OFFSET: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr,
    DEPENDENT: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    group = tl.arange(0, COLUMNS // GROUP)[None, :, None]
    column = group * GROUP + tl.arange(0, GROUP)[None, None, :]
    mask = (row < num_rows) & (column < DEPTH)
    follow_previous_kernel(DEPENDENT)

    x = tl.load(x_ptr + row * x_stride + column, mask, other=0.0).to(tl.float32)
    if bias_ptr is not None:
        x = tl.where(mask, x - _sum_of_row(x) / DEPTH, 0.0)
    if norm_ptr is not None:
        squares = _sum_of_row(x * x)
        gain = tl.load(norm_ptr + column, column < DEPTH, other=0.0).to(tl.float32)
        x *= tl.rsqrt(squares / DEPTH + eps) * (gain + NORM_OFFSET)
    if bias_ptr is not None:
        x += tl.load(bias_ptr + column, column < DEPTH, other=0.0).to(tl.float32)
    if ACTIVATION is not None:
        x = activate(x, ACTIVATION)
    if unrounded_ptr is not None:
        tl.store(unrounded_ptr + row * DEPTH + column, x, mask)
    scale = scale_to_fit(tl.max(tl.abs(x), axis=2, keep_dims=True))
    tl.store(scales_ptr + row * GROUPS + group, scale, (row < num_rows) & (group < GROUPS))
    tl.store(codes_ptr + row * DEPTH + column, to_codes(x, scale), mask)


@triton.jit
def _sum_of_row(x):
    return tl.sum(tl.sum(x, axis=2, keep_dims=True), axis=1, keep_dims=True)


def round_inputs(
    x: torch.Tensor,
    group: int,
    norm: InputNorm = NO_NORM,
    *,
    norm_bias: torch.Tensor | None = None,
    activation: str | None = None,
    unrounded: torch.Tensor | None = None,
    out: RoundedRows | None = None,
) -> RoundedRows:
    """A bias makes the norm a LayerNorm. `unrounded` also gets the result, in x's dtype."""
    runtime, (rows, depth) = runtime_for("x", x), x.shape
    if out is None:
        out = room_to_round_into(x, rows, depth, group)
    tile = runtime.tiles.rows(depth, rows, runtime.limits, whole=True)
    warps = min(tile.warps, max(4, tile.columns // 1024))  # tuned on an H200
    _round_inputs_kernel[(ceil_div(rows, tile.rows),)](
        x, norm.weight, norm_bias, unrounded, *as_written(out), rows, x.stride(0), norm.eps,
        DEPTH=depth, GROUPS=out.scales.shape[1], NORM_OFFSET=norm.offset, ACTIVATION=activation,
        ROWS=tile.rows, COLUMNS=tile.columns, GROUP=group or tile.columns,
        num_warps=warps, **runtime.launch_options,
    )  # fmt: skip
    return out
