"""A latent's 512 channels of results are too many for one group's registers, so each takes half.

The first group also computes the weights, and hands them to the second.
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
from vllm_plugin.ops.attention.hopper.pipeline import GROUP_ROWS
from vllm_plugin.ops.attention.hopper.prefill import start_scores
from vllm_plugin.ops.attention.hopper.softmax import (
    as_left_operand,
    by_row_of,
    product_layout,
    start_rows,
    weigh,
    zeros,
)


class Handover(NamedTuple):
    ring: Any
    weights: Any
    by_row: Any  # the decay, the maximum and the sum


@gluon.jit
def make_handover(dtype: gl.constexpr, C: gl.constexpr):
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    by_row = gl.allocate_shared_memory(gl.float32, [3, GROUP_ROWS], PLAIN)
    weights = pipeline.make_tiles(dtype, 1, GROUP_ROWS, C.keys).index(0)
    return Handover(pipeline.make_ring(2, 1, 1, 1), weights, by_row)


@gluon.jit
def _add_values(weights, total, decay, keys, use, HALF: gl.constexpr):
    total *= by_row_of(decay, total)[:, None]
    v = keys.parts[HALF].tiles.index(pipeline.slot_of(keys.ring, use))
    summing = warpgroup_mma(weights, v, total, is_async=True)
    total = warpgroup_mma_wait(0, deps=[summing, weights])[0]
    pipeline.free(keys.ring, use)
    return total


@gluon.jit
def attend_first_half(work, queries, keys, handover, logits, results, C: gl.constexpr):
    unit, taken, use = work_tiles.first_unit(work, C), 0, 0
    while unit.number < work.units:
        base, turns = work_tiles.turns_of(unit, C)
        total = zeros(C.value_size // 2)
        row_max, sums = start_rows(C)
        pipeline.wait_until_filled(queries.ring, taken)
        for _ in range(turns):
            pipeline.wait_until_filled(keys.ring, use)
            scores = warpgroup_mma_wait(0, deps=[start_scores(queries, keys, use, 0, C)])
            scores, decay, row_max, sums = weigh(
                scores, row_max, sums, logits, unit, unit.first_row, base, C
            )
            weights = scores.to(handover.weights.dtype)
            pipeline.wait_until_free(handover.ring, use)
            handover.weights.store(weights)
            handover.by_row.index(0).store(decay)
            handover.by_row.index(1).store(row_max)
            handover.by_row.index(2).store(gl.sum(sums, 1))
            fence_async_shared()
            pipeline.fill(handover.ring, use)
            weights = as_left_operand(weights, total)
            total = _add_values(weights, total, decay, keys, use, 0)
            base, use = base + C.keys, use + 1

        following = work_tiles.read_next(work, C)
        pipeline.free(queries.ring, taken)
        work_tiles.store_results(total, row_max, gl.sum(sums, 1), results, unit, 0, 0, C)
        unit, taken = following, taken + 1


@gluon.jit
def attend_second_half(work, queries, keys, handover, results, C: gl.constexpr):
    BY_ROW: gl.constexpr = gl.SliceLayout(1, product_layout(C.value_size // 2))
    unit, taken, use = work_tiles.first_unit(work, C), 0, 0
    while unit.number < work.units:
        total = zeros(C.value_size // 2)
        row_max = gl.full([GROUP_ROWS], 0.0, gl.float32, BY_ROW)
        row_sum = gl.full([GROUP_ROWS], 0.0, gl.float32, BY_ROW)
        for _ in range(work_tiles.turns_of(unit, C)[1]):
            pipeline.wait_until_filled(keys.ring, use)
            pipeline.wait_until_filled(handover.ring, use)
            decay = handover.by_row.index(0).load(BY_ROW)
            row_max = handover.by_row.index(1).load(BY_ROW)
            row_sum = handover.by_row.index(2).load(BY_ROW)
            total = _add_values(handover.weights, total, decay, keys, use, 1)
            pipeline.free(handover.ring, use)
            use += 1

        pipeline.wait_until_filled(queries.ring, taken)
        following = work_tiles.read_next(work, C)
        pipeline.free(queries.ring, taken)
        work_tiles.store_results(total, row_max, row_sum, results, unit, 0, C.value_size // 2, C)
        unit, taken = following, taken + 1
