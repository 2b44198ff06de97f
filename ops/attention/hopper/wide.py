"""The consumer warp groups for values of 512 channels: absorbed MLA's, and Gemma 4's.

An accumulator of 512 channels is too large for one warp group's registers, so each takes half. The
first also computes QK and the softmax, and passes the probabilities to the second. In absorbed MLA,
the first two parts of the keys are the values, so the first consumer's `values` is None.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from vllm_plugin.ops.attention.hopper import pipeline, work_tiles
from vllm_plugin.ops.attention.hopper.pipeline import WGMMA_M
from vllm_plugin.ops.attention.hopper.prefill import issue_qk
from vllm_plugin.ops.attention.hopper.softmax import (
    acc_layout,
    as_a_operand,
    init_softmax,
    softmax_step,
    to_row_layout,
    zeros,
)


class SoftmaxExchange(NamedTuple):
    """The shared memory in which the first consumer passes a step's softmax to the second."""

    pipe: Any
    probs: Any
    row_stats: Any  # each row's rescale factor, maximum and sum


@gluon.jit
def make_exchange(dtype: gl.constexpr, C: gl.constexpr):
    UNSWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    row_stats = gl.allocate_shared_memory(gl.float32, [3, WGMMA_M], UNSWIZZLED)
    probs = pipeline.allocate_tiles(dtype, 1, WGMMA_M, C.block_n).index(0)
    pipe = pipeline.make_pipeline(2 if C.absorbed else 3, 1, 1, 1)
    return SoftmaxExchange(pipe, probs, row_stats)


@gluon.jit
def _accumulate_pv(probs, acc, rescale, values, step, HALF: gl.constexpr):
    """Rescale `acc`, add P times one half of the values' channels, and release the stage."""
    acc *= to_row_layout(rescale, acc)[:, None]
    v = values.parts[HALF].smem.index(pipeline.stage_of(values.pipe, step))
    pv = warpgroup_mma(probs, v, acc, is_async=True)
    acc = warpgroup_mma_wait(0, deps=[pv, probs])[0]
    pipeline.consumer_release(values.pipe, step)
    return acc


@gluon.jit
def first_half(scheduler, queries, keys, values, exchange, scaling, outputs, C: gl.constexpr):
    """Compute QK, the softmax and the first half of the output channels of each work tile."""
    tile, q_step, step = work_tiles.first_tile(scheduler, C), 0, 0
    while tile.id < scheduler.num_tiles:
        start_n, steps = work_tiles.kv_steps(tile, C)
        acc = zeros(C.value_size // 2)
        row_max, sums = init_softmax(C)
        pipeline.consumer_wait(queries.pipe, q_step)
        for _ in range(steps):
            pipeline.consumer_wait(keys.pipe, step)
            scores = warpgroup_mma_wait(0, deps=[issue_qk(queries, keys, step, 0, C)])
            if values is not None:
                pipeline.consumer_release(keys.pipe, step)
            scores, rescale, row_max, sums = softmax_step(
                scores, row_max, sums, scaling, tile, tile.first_row, start_n, C
            )
            probs = scores.to(exchange.probs.dtype)
            pipeline.producer_acquire(exchange.pipe, step)
            exchange.probs.store(probs)
            exchange.row_stats.index(0).store(rescale)
            exchange.row_stats.index(1).store(row_max)
            exchange.row_stats.index(2).store(gl.sum(sums, 1))
            fence_async_shared()
            pipeline.producer_commit(exchange.pipe, step)
            probs = as_a_operand(probs, acc)
            if values is not None:
                pipeline.consumer_wait(values.pipe, step)
                acc = _accumulate_pv(probs, acc, rescale, values, step, 0)
            else:
                acc = _accumulate_pv(probs, acc, rescale, keys, step, 0)
            start_n, step = start_n + C.block_n, step + 1

        next_tile = work_tiles.receive_tile(scheduler, C)
        pipeline.consumer_release(queries.pipe, q_step)
        work_tiles.store_output(acc, row_max, gl.sum(sums, 1), outputs, tile, 0, 0, C)
        tile, q_step = next_tile, q_step + 1


@gluon.jit
def second_half(scheduler, queries, values, exchange, outputs, C: gl.constexpr):
    """Compute the second half of the output channels from the first consumer's probabilities."""
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, acc_layout(C.value_size // 2))
    tile, q_step, step = work_tiles.first_tile(scheduler, C), 0, 0
    while tile.id < scheduler.num_tiles:
        acc = zeros(C.value_size // 2)
        row_max = gl.full([WGMMA_M], 0.0, gl.float32, ROW_LAYOUT)
        row_sum = gl.full([WGMMA_M], 0.0, gl.float32, ROW_LAYOUT)
        for _ in range(work_tiles.kv_steps(tile, C)[1]):
            pipeline.consumer_wait(values.pipe, step)
            pipeline.consumer_wait(exchange.pipe, step)
            rescale = exchange.row_stats.index(0).load(ROW_LAYOUT)
            row_max = exchange.row_stats.index(1).load(ROW_LAYOUT)
            row_sum = exchange.row_stats.index(2).load(ROW_LAYOUT)
            acc = _accumulate_pv(exchange.probs, acc, rescale, values, step, 1)
            pipeline.consumer_release(exchange.pipe, step)
            step += 1

        pipeline.consumer_wait(queries.pipe, q_step)
        next_tile = work_tiles.receive_tile(scheduler, C)
        pipeline.consumer_release(queries.pipe, q_step)
        work_tiles.store_output(acc, row_max, row_sum, outputs, tile, 0, C.value_size // 2, C)
        tile, q_step = next_tile, q_step + 1
