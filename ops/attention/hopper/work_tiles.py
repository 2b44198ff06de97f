"""How programs share out the units, and where a unit's results go."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_plugin.ops.attention.hopper.pipeline import GROUP_ROWS
from vllm_plugin.ops.attention.hopper.softmax import by_row_of
from vllm_plugin.ops.attention.records import load_count, load_fields
from vllm_plugin.ops.attention.rows import (
    finish_rows,
    head_pointers,
    round_rows,
    store_part,
    tile_rows,
)

_ONE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class Work(NamedTuple):
    items_ptr: Any
    units: Any
    programs: Any  # The others leave at once.
    mailbox: Any  # The loader names the next unit here, with each unit's queries.


class Unit(NamedTuple):
    number: Any
    kv_head: Any
    first_token: Any
    query_len: Any
    first_row: Any
    slot: Any
    request: Any
    context: Any
    start: Any
    end: Any


class Results(NamedTuple):
    out_ptr: Any
    out_strides: Any
    out_log_sums_ptr: Any
    out_scales_ptr: Any
    sinks_ptr: Any
    partials_ptr: Any
    log_sums_ptr: Any


@gluon.constexpr_function
def _store_layout(columns: int) -> Any:
    """Each warp keeps its rows of the accumulator, and each thread has 16 bytes side by side."""
    further = [[0, 1 << bit] for bit in range(5, columns.bit_length() - 1)]
    registers = [[0, 1], [0, 2], [0, 4], [8, 0], *further]
    lanes = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def find_work(items_ptr, C: gl.constexpr):
    """It leaves multiprocessors to the decodes alongside, unless that would add a round of units.
    Half of them can draw all of the memory's bandwidth."""
    units = load_count(items_ptr) * C.kv_heads
    wanted = gl.cdiv(gl.num_programs(0) * gl.maximum(100 - load_count(items_ptr + 2), 50), 100)
    programs = gl.minimum(gl.cdiv(units, gl.maximum(units // wanted, 1)), gl.num_programs(0))
    mailbox = gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Work(items_ptr, units, programs, mailbox)


@gluon.jit
def first_unit(work, C: gl.constexpr):
    program = gl.program_id(0)
    return read_unit(work, gl.where(program < work.programs, program, work.units), C)


@gluon.jit
def read_unit(work, number, C: gl.constexpr):
    """Past the last unit, its fields mean nothing."""
    item = load_fields(work.items_ptr, gl.where(number < work.units, number // C.kv_heads, 0), 8)
    return Unit(number, number % C.kv_heads, *item)


@gluon.jit
def announce_next(work):
    """The plan's order is longest first. Whoever takes the last ticket resets them for the next
    launch."""
    number = work.programs
    if number < work.units:
        ticket = gl.atomic_add(work.items_ptr + 1, 1, sem="relaxed")
        gl.store(work.items_ptr + 1, 0, ticket == work.units - 1)
        number += ticket
    return number


@gluon.jit
def post(work, number):
    work.mailbox.store(gl.full([1], 0, gl.int32, _ONE) + number)


@gluon.jit
def read_next(work, C: gl.constexpr):
    return read_unit(work, gl.max(work.mailbox.load(_ONE), 0), C)


@gluon.jit
def turns_of(unit, C: gl.constexpr):
    """The first turn's first key, and how many turns there are. Without keys, one sees none."""
    first_key = unit.start & -C.keys
    return first_key, gl.maximum(gl.cdiv(unit.end - first_key, C.keys), 1)


@gluon.jit
def _locate(like, results, unit, skipped, first_column, C: gl.constexpr):
    LAYOUT: gl.constexpr = like.type.layout
    row = skipped + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, LAYOUT))
    column = first_column + gl.arange(0, like.shape[1], gl.SliceLayout(0, LAYOUT))
    query, head, exists = tile_rows(unit.first_row + row, unit.kv_head, unit.query_len, C.group)
    token, exists = unit.first_token + query, exists & (row < C.rows)
    out_ptrs, mask = head_pointers(
        results.out_ptr, results.out_strides, token, head, exists, column, C.value_size
    )
    return row, column, token, head, exists, out_ptrs, mask


@gluon.jit
def store_results(total, row_max, row_sum, results, unit, skipped, first_column, C: gl.constexpr):
    """A group's part of the tile, which starts `skipped` rows down."""
    COLUMNS: gl.constexpr = total.shape[1]
    state = total, by_row_of(row_max, total), by_row_of(row_sum, total)
    row, column, token, head, exists, out_ptrs, mask = _locate(
        total, results, unit, skipped, first_column, C
    )
    if unit.slot < 0:
        out = finish_rows(
            state, out_ptrs, mask, results.out_log_sums_ptr, results.sinks_ptr, token, head, exists,
            C.kv_heads * C.group,
        )  # fmt: skip
        out = round_rows(
            out, results.out_scales_ptr, row, token, head, exists, C.kv_heads * C.group,
            C.paired_scales,
        )  # fmt: skip
        out = out.to(out_ptrs.dtype.element_ty)
        if not C.latent:  # which has no shared memory left for this
            out = gl.convert_layout(out, _store_layout(COLUMNS))
        wide = _locate(out, results, unit, skipped, first_column, C)
        gl.store(wide[5], out, wide[6])
    else:
        row += (unit.slot * C.kv_heads + unit.kv_head) * C.rows
        store_part(
            state, results.partials_ptr, results.log_sums_ptr, row, exists, column, C.value_size
        )
