"""Copies between a table by request index and a batch, whose padding has the index -1."""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.pdl import pdl_wait_and_trigger
from vllm_plugin.ops.runtime import replaceable, runtime_for
from vllm_plugin.ops.shapes import ceil_div

_BLOCK_N = 1024


@triton.jit(do_not_specialize=["width"])
def _copy_rows_kernel(
    table_ptr, batch_ptr, req_idx_ptr, width,
    TO_BATCH: tl.constexpr, BLOCK_N: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    pdl_wait_and_trigger(USE_PDL)

    req_idx = tl.load(req_idx_ptr + row).to(tl.int64)
    table_ptr, batch_ptr = table_ptr + req_idx * width + column, batch_ptr + row * width + column
    in_table = (column < width) & (req_idx >= 0)
    if TO_BATCH:
        tl.store(batch_ptr, tl.load(table_ptr, in_table, other=0), column < width)
    else:
        tl.store(table_ptr, tl.load(batch_ptr, in_table), in_table)


def _copy_rows(
    table: torch.Tensor, req_indices: torch.Tensor, batch: torch.Tensor, *, to_batch: bool
) -> None:
    rows, width = len(req_indices), table.shape[1]
    if batch.shape != (rows, width) or not (table.is_contiguous() and batch.is_contiguous()):
        raise ValueError(f"table and batch must be contiguous, and batch [{rows}, {width}]")
    _copy_rows_kernel[(rows, ceil_div(width, _BLOCK_N))](
        table, batch, req_indices, width,
        TO_BATCH=to_batch, BLOCK_N=_BLOCK_N, **runtime_for("table", table).launch_options,
    )  # fmt: skip


@replaceable
def gather_rows(table: torch.Tensor, req_indices: torch.Tensor, batch: torch.Tensor) -> None:
    """Fill each row of `batch` from its request's row of `table`, and padding with zeros."""
    _copy_rows(table, req_indices, batch, to_batch=True)


@replaceable
def scatter_rows(table: torch.Tensor, req_indices: torch.Tensor, batch: torch.Tensor) -> None:
    """Write each row of `batch` but padding to its request's row of `table`."""
    _copy_rows(table, req_indices, batch, to_batch=False)
