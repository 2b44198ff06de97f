"""The int32 tables that the plan kernels write and the others read.

`cascade_kernels.py` has three more.
Row 0 of each holds the number of records; the records follow. In the items' row 0, the second
field counts the tickets that the Hopper kernel's programs have taken, and is 0 between launches.
The third is the percentage of the batch's time that goes to the pass alongside this one.

A tile is up to ROWS consecutive rows of one request, where row = query token * GROUP + query head
within the KV head. An item is one tile against one range of keys, and runs once for each KV head.
A tile whose keys are split over several items leaves its results in consecutive scratch slots.

    item   first token, query length, first row, slot, request, context, key start, key end
    merge  first token, query length, first row, first slot, parts

The first two fields are the request's, and its context is the position of its first query. Without
causality that is the sequence's length, so every key lies behind it. The slot of a tile that is not
split is -1.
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
    return tl.load(table_ptr, cache_modifier=".cg")


@triton.jit
def load_fields(table_ptr, index, FIELDS: tl.constexpr):
    """Past the L1 cache, which may be stale until `follow_previous_kernel` returns."""
    fields = ()
    for field in tl.static_range(FIELDS):
        value = tl.load(field_pointer(table_ptr, index, field), cache_modifier=".cg")
        fields += (value,)  # type: ignore[assignment]
    return fields
