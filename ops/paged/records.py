"""The two int32 tables that the plan kernel writes and the other kernels read.

Row 0 of each holds the number of records; the records follow.

A tile is up to ROWS consecutive rows of one request, where row = query token * GROUP + query head
within the KV head. An item is one tile against one range of keys, and runs once for each KV head.
A tile whose keys are split over several items leaves its results in consecutive scratch slots and
has a merge record.
"""

import triton
import triton.language as tl

RECORD_WIDTH = 8
_WIDTH = tl.constexpr(RECORD_WIDTH)


@triton.jit
def store_record(table_ptr, index, mask, fields):
    for field in tl.static_range(len(fields)):
        tl.store(table_ptr + (index + 1) * _WIDTH + field, fields[field], mask)


@triton.jit
def load_field(table_ptr, index, FIELD: tl.constexpr):
    return tl.load(table_ptr + (index + 1) * _WIDTH + FIELD)


@triton.jit
def load_tile(table_ptr, index):
    """Both tables' records begin with: the request's first token and query length, the tile's
    first row, and the (first) scratch slot, which is -1 for a tile that is not split."""
    return (
        load_field(table_ptr, index, 0),
        load_field(table_ptr, index, 1),
        load_field(table_ptr, index, 2),
        load_field(table_ptr, index, 3),
    )


@triton.jit
def load_keys_of_item(items_ptr, index):
    """An item goes on: its request, the position of that request's first query, and its keys'
    start and end."""
    return (
        load_field(items_ptr, index, 4),
        load_field(items_ptr, index, 5),
        load_field(items_ptr, index, 6),
        load_field(items_ptr, index, 7),
    )


@triton.jit
def load_parts_of_merge(merges_ptr, index):
    """A merge record goes on: the number of parts."""
    return load_field(merges_ptr, index, 4)
