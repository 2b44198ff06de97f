"""The producer warp group, which copies Q, K and V into shared memory ahead of their use.

Where the launcher gives descriptors, TMA copies the K/V steps that lie wholly in a tile's range.
All else takes cp.async, 16 bytes a thread: slots outside a request and channels past a head may
hold NaN, and a masked copy writes zeros.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from vllm_plugin.ops.attention.hopper import pipeline, work_tiles
from vllm_plugin.ops.attention.hopper.pipeline import WARP_GROUP_THREADS, WGMMA_M
from vllm_plugin.ops.attention.rows import head_pointers, unpack_rows
from vllm_plugin.ops.gluon_copies import async_load, reinterpret, tma_load

# Eight threads take 128 bytes of a row, so a thread has few block ids to look up.
_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class QueryPart(NamedTuple):
    """One part of the queries' channels, with a shared-memory tile for each WGMMA_M rows."""

    smem: Any
    ptr: Any
    strides: Any


class CachePart(NamedTuple):
    """One part of the keys' or values' channels, with a shared-memory tile for each stage."""

    smem: Any
    ptr: Any
    head_stride: Any
    block_stride: Any
    token_stride: Any


class Operand(NamedTuple):
    """Q, K or V: the parts of its channels, and the pipeline that guards them."""

    pipe: Any
    parts: Any
    descriptors: Any  # TMA's, one for each part, or none


@gluon.constexpr_function
def _channels(index: int, width: int, head_size: int) -> int:
    """Count the channels in a part's tile of `width`. Only a head below 128 may not fill it."""
    return min(width, head_size - 64 * index) if head_size < 128 else width


@gluon.jit
def _load_queries(parts, tile, C: gl.constexpr):
    """Start the asynchronous copy of a work tile's queries."""
    for consumer in gl.static_range(1 if C.value_size == 512 else 2):
        row = consumer * WGMMA_M + gl.arange(0, WGMMA_M, gl.SliceLayout(1, _LAYOUT))
        query, head, valid = unpack_rows(
            tile.first_row + row, tile.kv_head, tile.query_len, C.group
        )
        for index in gl.static_range(len(parts)):
            part = parts[index]
            column = gl.arange(0, part.smem.shape[2], gl.SliceLayout(0, _LAYOUT))
            pointers, mask = head_pointers(
                part.ptr, part.strides, tile.first_token + query, head, valid & (row < C.block_m),
                column, _channels(index, part.smem.shape[2], C.head_size),
            )  # fmt: skip
            async_load(part.smem.index(consumer), pointers, mask)


@gluon.jit
def _load_kv_step(operand, step, table_ptr, tile, start_n, C: gl.constexpr):
    """Start the copy of block_n keys or values from `start_n` on, once their stage is empty."""
    if not C.tma:
        _copy_masked(operand, step, table_ptr, tile, start_n, C)
    elif (start_n >= tile.start) & (start_n + C.block_n <= tile.end):
        _copy_whole(operand, step, table_ptr, tile.kv_head, start_n, C)
    else:
        _copy_masked(operand, step, table_ptr, tile, start_n, C)


@gluon.jit
def _copy_whole(operand, step, table_ptr, kv_head, start_n, C: gl.constexpr):
    """Copy a step that lies within one block, by TMA."""
    block = gl.load(table_ptr + start_n // C.block_size)
    pipeline.producer_acquire(operand.pipe, step)
    stage = pipeline.stage_of(operand.pipe, step)
    full = operand.pipe.full.index(stage)
    for index in gl.static_range(len(operand.parts)):
        part = operand.parts[index]
        at = block, start_n % C.block_size, gl.where(part.head_stride == 0, 0, kv_head)
        _copy_part(operand.descriptors[index], at, full, part.smem, stage)
    mbarrier.arrive(full, count=WARP_GROUP_THREADS - len(operand.parts))  # Each `expect` was one.


@gluon.jit
def _copy_part(descriptor, at, full, smem, stage):
    """Copy a part in boxes of 64 channels, which is how a swizzled tile holds them."""
    BOXES: gl.constexpr = smem.shape[2] // 64
    SHAPE: gl.constexpr = [smem.shape[0] * BOXES, 1, smem.shape[1], 1, 64]
    boxes = reinterpret(smem, smem.dtype, SHAPE, descriptor.layout)
    mbarrier.expect(full, BOXES * descriptor.block_type.nbytes)
    for box in gl.static_range(BOXES):
        target = boxes.index(stage * BOXES + box)
        tma_load(descriptor, [at[0], at[1], at[2], 64 * box], full, target)


@gluon.jit
def _copy_masked(operand, step, table_ptr, tile, start_n, C: gl.constexpr):
    """Copy a step by cp.async, with zeros for the keys outside the tile's range."""
    offs_n = gl.arange(0, C.block_n, gl.SliceLayout(1, _LAYOUT))
    key = start_n + offs_n
    in_range = key < tile.end
    if C.window is not None:
        in_range &= key >= tile.start
    is_listed = in_range
    if C.block_d_tail and C.block_size % C.block_n == 0:
        # One block id serves the step. Matmuls this narrow would not hide an address for each key.
        entry, is_listed = start_n // C.block_size, start_n < tile.end
        offset = (start_n % C.block_size).to(gl.int64) + offs_n
    elif C.block_n % C.block_size == 0:
        entry, offset = start_n // C.block_size + offs_n // C.block_size, offs_n % C.block_size
    else:
        entry, offset = key // C.block_size, key % C.block_size
    block = gl.load(table_ptr + entry, is_listed, other=0).to(gl.int64)

    pipeline.producer_acquire(operand.pipe, step)
    for index in gl.static_range(len(operand.parts)):
        part = operand.parts[index]
        column = gl.arange(0, part.smem.shape[2], gl.SliceLayout(0, _LAYOUT))
        rows = part.ptr + tile.kv_head.to(gl.int64) * part.head_stride
        rows += block * part.block_stride + offset.to(gl.int64) * part.token_stride
        smem = part.smem.index(pipeline.stage_of(operand.pipe, step))
        pointers, mask = rows[:, None] + column[None, :], in_range[:, None]
        if _channels(index, smem.shape[1], C.head_size) < smem.shape[1]:
            mask &= column[None, :] < _channels(index, smem.shape[1], C.head_size)
        async_load(smem, pointers, mask, cache_modifier=".cg")
    pipeline.producer_commit_async(operand.pipe, step)


@gluon.jit
def produce(scheduler, queries, keys, values, table, C: gl.constexpr):
    """Load each work tile's operands, and claim the next tile for the consumers.

    K and V are loaded in the order of their use. That puts V one step behind K, except for values
    of 512 channels, whose consumers finish each step before the next. Absorbed MLA has no V.
    """
    V_LAGS: gl.constexpr = C.value_size < 512
    tile, q_step, step = work_tiles.first_tile(scheduler, C), 0, 0
    while tile.id < scheduler.num_tiles:
        table_ptr = table[0] + tile.request.to(gl.int64) * table[1]
        start_n, steps = work_tiles.kv_steps(tile, C)
        _load_kv_step(keys, step, table_ptr, tile, start_n, C)

        next_id = work_tiles.claim_next_tile(scheduler)
        pipeline.producer_acquire(queries.pipe, q_step)
        _load_queries(queries.parts, tile, C)
        pipeline.producer_commit_async(queries.pipe, q_step)
        work_tiles.publish_tile(scheduler, next_id)
        pipeline.producer_commit(queries.pipe, q_step)

        for n in range(1, steps + 1):
            if values is not None and not V_LAGS:
                _load_kv_step(values, step, table_ptr, tile, start_n, C)
            if n < steps:
                _load_kv_step(keys, step + 1, table_ptr, tile, start_n + C.block_n, C)
            if V_LAGS:
                _load_kv_step(values, step, table_ptr, tile, start_n, C)
            start_n, step = start_n + C.block_n, step + 1
        tile, q_step = work_tiles.load_tile(scheduler, next_id, C), q_step + 1
