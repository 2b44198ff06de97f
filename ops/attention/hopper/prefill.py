"""Two groups of warps each take 64 rows of a tile.

While a group takes one turn's softmax, the matrix unit works on its previous turn's values and on
the other group's products.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from vllm_plugin.ops.attention.hopper import pipeline, work_tiles
from vllm_plugin.ops.attention.hopper.pipeline import GROUP_ROWS
from vllm_plugin.ops.attention.hopper.softmax import (
    as_left_operand,
    by_row_of,
    pack,
    start_rows,
    unpack,
    weigh,
    zeros,
)


@gluon.jit
def start_scores(queries, keys, use, group, C: gl.constexpr):
    # LLVM would otherwise keep an address for every 16 channels of the queries, and spill them.
    group = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [group], gl.int32, False, 1)
    scores = zeros(C.keys)
    for index in gl.static_range(len(keys.parts)):
        q = queries.parts[index].tiles.index(group)
        k = keys.parts[index].tiles.index(pipeline.slot_of(keys.ring, use))
        scores = warpgroup_mma(q, k.permute([1, 0]), scores, use_acc=index > 0, is_async=True)
    return scores


@gluon.jit
def _start_values(words, total, decay, values, use):
    """Also returns the weights, whose registers are in use until the product ends."""
    total *= by_row_of(decay, total)[:, None]
    pipeline.wait_until_filled(values.ring, use)
    v = values.parts[0].tiles.index(pipeline.slot_of(values.ring, use))
    weights = as_left_operand(unpack(words, v.dtype), total)
    return warpgroup_mma(weights, v, total, is_async=True), weights


@gluon.jit
def attend_rows(work, queries, keys, values, logits, results, GROUP: gl.constexpr, C: gl.constexpr):
    DTYPE: gl.constexpr = keys.parts[0].tiles.dtype
    SKIPPED: gl.constexpr = GROUP * GROUP_ROWS
    unit, taken, use = work_tiles.first_unit(work, C), 0, 0
    while unit.number < work.units:
        first_row = unit.first_row + SKIPPED
        base, turns = work_tiles.turns_of(unit, C)
        total = zeros(C.value_size)
        row_max, sums = start_rows(C)

        pipeline.wait_until_filled(queries.ring, taken)
        pipeline.wait_until_filled(keys.ring, use)
        scores = warpgroup_mma_wait(0, deps=[start_scores(queries, keys, use, GROUP, C)])
        pipeline.free(keys.ring, use)
        scores, decay, row_max, sums = weigh(
            scores, row_max, sums, logits, unit, first_row, base, C
        )
        words = pack(scores, DTYPE)
        for _ in range(1, turns):
            base += C.keys
            pipeline.wait_until_filled(keys.ring, use + 1)
            scoring = start_scores(queries, keys, use + 1, GROUP, C)
            summing, weights = _start_values(words, total, decay, values, use)
            scores = warpgroup_mma_wait(1, deps=[scoring])
            pipeline.free(keys.ring, use + 1)
            scores, decay, row_max, sums = weigh(
                scores, row_max, sums, logits, unit, first_row, base, C
            )
            # This passes at once. Its branch keeps ptxas from moving the wait before the softmax.
            pipeline.wait_until_filled(values.ring, use)
            total, weights, scores = warpgroup_mma_wait(0, deps=[summing, weights, scores])
            pipeline.free(values.ring, use)
            words, use = pack(scores, DTYPE), use + 1

        following = work_tiles.read_next(work, C)
        pipeline.free(queries.ring, taken)
        summing, weights = _start_values(words, total, decay, values, use)
        total, weights = warpgroup_mma_wait(0, deps=[summing, weights])
        pipeline.free(values.ring, use)
        work_tiles.store_results(total, row_max, gl.sum(sums, 1), results, unit, SKIPPED, 0, C)
        unit, taken, use = following, taken + 1, use + 1
