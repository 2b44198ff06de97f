"""The int32 tables of records that the plan kernels write and the other kernels read.

A query tile is up to BLOCK_M consecutive rows of one request, where row = query token * GROUP +
query head within the KV head, and GROUP is the GQA group size. A work tile is one query tile
against one range of keys, and runs once for each KV head. Under split-KV a query tile has several
work tiles, which write consecutive partials (an output and its log-sum-exp, or LSE) to scratch
memory. A merge record describes their reduction.

    work tile  first token, query length, first row, partial, request, context, key start, key end
    merge      first token, query length, first row, first partial, number of partials

The first two fields are the request's, and its context is the position of its first query. In
non-causal attention that is the sequence's length, so every key lies before it. The partial of a
query tile that is not split is -1. `cascade_kernels.py` has three more kinds of record.

Row 0 of each table is a header whose first field is the number of records. In the work tiles'
header, the second field is the Hopper kernel's atomic tile counter, which is 0 between launches.
The third is this pass's percentage of the SMs. The rest are left to a pass that overlaps it.
"""

import triton
import triton.language as tl

RECORD_WIDTH = 8
_WIDTH = tl.constexpr(RECORD_WIDTH)


@triton.jit
def field_pointer(table_ptr, index, field):
    return table_ptr + (index + 1) * _WIDTH + field


@triton.jit
def store_fields(table_ptr, index, mask, fields):
    for field in tl.static_range(len(fields)):
        tl.store(field_pointer(table_ptr, index, field), fields[field], mask)


@triton.jit
def load_count(table_ptr):
    """Load a table's number of records, bypassing L1."""
    return tl.load(table_ptr, cache_modifier=".cg")


@triton.jit
def load_fields(table_ptr, index, FIELDS: tl.constexpr):
    """Load a record's first FIELDS fields, bypassing L1, which may be stale before the PDL wait."""
    fields = ()
    for field in tl.static_range(FIELDS):
        value = tl.load(field_pointer(table_ptr, index, field), cache_modifier=".cg")
        fields += (value,)  # type: ignore[assignment]
    return fields
