"""Copies tokens into the order of their experts, since Hopper's TMA cannot gather rows."""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.matmul.activation_quant import (
    Activations,
    QuantisedActivations,
    empty_quantised,
    output_tensors,
)
from vllm_plugin.ops.pdl import pdl_wait_and_trigger
from vllm_plugin.ops.runtime import Runtime
from vllm_plugin.ops.shapes import next_power_of_2

_ROWS, _COLUMNS = 8, 4096  # that a program copies at once
_PROGRAMS_A_RECORD = 4


@triton.jit
def _drop_empty_records(records_ptr, kept_ptr, num_records):
    """Store the number of records that have rows, and then those records."""
    kept = 0
    for start in range(0, num_records, 1024):
        record = start + tl.arange(0, 1024)
        has_rows = tl.load(records_ptr + 3 * record + 2, record < num_records, other=0) > 0
        place = kept + tl.cumsum(has_rows.to(tl.int32)) - 1
        for field in tl.static_range(3):
            value = tl.load(records_ptr + 3 * record + field, has_rows)
            tl.store(kept_ptr + 1 + 3 * place + field, value, has_rows)
        kept += tl.sum(has_rows.to(tl.int32))
    tl.store(kept_ptr, kept)


@triton.jit
def _copy_rows(source_ptrs, target_ptrs, mask, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    for start in tl.static_range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        inside = mask & (column < WIDTH)
        tl.store(target_ptrs + column, tl.load(source_ptrs + column, inside), inside)


@triton.jit(do_not_specialize=["num_records"])
def _gather_by_expert_kernel(
    x_ptr, scales_ptr, order_ptr, records_ptr, out_ptr, out_scales_ptr, kept_ptr,
    num_records, x_stride,
    TOP_K: tl.constexpr, K: tl.constexpr, GROUPS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_GROUPS: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """Copy a share of one record's rows. The grid is (record, share)."""
    record_ptr, share = records_ptr + 3 * tl.program_id(0), tl.program_id(1)
    pdl_wait_and_trigger(USE_PDL)

    if tl.program_id(0) + share == 0:
        _drop_empty_records(records_ptr, kept_ptr, num_records)
    first, count = tl.load(record_ptr + 1), tl.load(record_ptr + 2)
    for start in range(share * BLOCK_M, count, tl.num_programs(1) * BLOCK_M):
        offs_m = start + tl.arange(0, BLOCK_M)[:, None]
        row, mask = (first + offs_m).to(tl.int64), offs_m < count
        token = (tl.load(order_ptr + row, mask, other=0) // TOP_K).to(tl.int64)
        _copy_rows(x_ptr + token * x_stride, out_ptr + row * K, mask, K, BLOCK_K)
        if scales_ptr is not None:
            scale_ptrs = scales_ptr + token * GROUPS
            _copy_rows(scale_ptrs, out_scales_ptr + row * GROUPS, mask, GROUPS, BLOCK_GROUPS)


def gather_by_expert(
    runtime: Runtime, x: Activations, order: torch.Tensor, records: torch.Tensor, top_k: int
) -> tuple[Activations, torch.Tensor]:
    """Return a row of x for each of `sort_by_expert`'s indices, and the records that have rows.

    Those records follow their number. Without empty ones, persistent programs get equal shares.
    """
    source, scales = output_tensors(x)
    k, groups = source.shape[1], 1 if scales is None else scales.shape[1]
    out: Activations
    if isinstance(x, QuantisedActivations):
        out = empty_quantised(x, len(order), k, x.group)
    else:
        out = x.new_empty((len(order), k))
    num_records, kept = len(records) // 3, records.new_empty(1 + len(records))
    _gather_by_expert_kernel[(num_records, _PROGRAMS_A_RECORD)](
        source, scales, order, records, *output_tensors(out), kept,
        num_records, source.stride(0),
        TOP_K=top_k, K=k, GROUPS=groups, BLOCK_M=_ROWS, BLOCK_K=min(next_power_of_2(k), _COLUMNS),
        BLOCK_GROUPS=next_power_of_2(groups), num_warps=8, **runtime.launch_options,
    )  # fmt: skip
    return out, kept
