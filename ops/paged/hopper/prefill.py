"""Two groups of warps each take 64 rows of a tile.

While a group takes one turn's softmax, the matrix unit works on its previous turn's values and on
the other group's products.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from vllm_plugin.ops.paged.hopper import rings, units
from vllm_plugin.ops.paged.hopper.rings import GROUP_ROWS
from vllm_plugin.ops.paged.softmax import LOWEST


@gluon.jit
def start_scores(queries, keys, use, group, C: gl.constexpr):
    # LLVM would otherwise keep an address for every 16 channels of the queries, and spill them.
    group = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [group], gl.int32, False, 1)
    scores = gl.full([GROUP_ROWS, C.keys], 0.0, gl.float32, units.product_layout(C.keys))
    for index in gl.static_range(len(keys.parts)):
        q = queries.parts[index].tiles.index(group)
        k = keys.parts[index].tiles.index(rings.slot_of(keys.ring, use))
        scores = warpgroup_mma(q, k.permute([1, 0]), scores, use_acc=index > 0, is_async=True)
    return scores


@gluon.jit
def _start_values(weights, total, decay, values, use):
    total *= units.by_row_of(decay, total)[:, None]
    rings.wait_until_filled(values.ring, use)
    v = values.parts[0].tiles.index(rings.slot_of(values.ring, use))
    return warpgroup_mma(weights, v, total, is_async=True)


@gluon.jit
def attend_rows(
    work, queries, keys, values, batons, logits, results, GROUP: gl.constexpr, C: gl.constexpr
):  # fmt: skip
    """A baton makes the groups start their products in turn."""
    BY_ROW: gl.constexpr = gl.SliceLayout(1, units.product_layout(C.keys))
    DTYPE: gl.constexpr = keys.parts[0].tiles.dtype
    unit, taken, use, lap = units.read_unit(work, gl.program_id(0), C), 0, 0, 1 - GROUP
    while unit.number < work.units:
        first_row = unit.first_row + GROUP * GROUP_ROWS
        base, turns = units.turns_of(unit, C)
        total = gl.full(
            [GROUP_ROWS, C.value_size], 0.0, gl.float32, units.product_layout(C.value_size)
        )
        row_max = gl.full([GROUP_ROWS], LOWEST, gl.float32, BY_ROW)
        row_sum = gl.full([GROUP_ROWS], 0.0, gl.float32, BY_ROW)

        rings.wait_until_filled(queries.ring, taken)
        rings.wait_until_filled(keys.ring, use)
        scores = warpgroup_mma_wait(0, deps=[start_scores(queries, keys, use, GROUP, C)])
        rings.free(keys.ring, use)
        scores, decay, row_max, row_sum = units.weigh(
            scores, row_max, row_sum, logits, unit, first_row, base, C
        )
        weights = units.as_left_operand(scores, total, DTYPE)
        for _ in range(1, turns):
            base += C.keys
            rings.wait_until_filled(keys.ring, use + 1)
            mbarrier.wait(batons.index(GROUP), lap)
            scoring = start_scores(queries, keys, use + 1, GROUP, C)
            summing = _start_values(weights, total, decay, values, use)
            mbarrier.arrive(batons.index(1 - GROUP))
            scores = warpgroup_mma_wait(1, deps=[scoring])
            rings.free(keys.ring, use + 1)
            scores, decay, row_max, row_sum = units.weigh(
                scores, row_max, row_sum, logits, unit, first_row, base, C
            )
            # This passes at once. Its branch keeps ptxas from moving the wait before the softmax.
            rings.wait_until_filled(values.ring, use)
            total, weights, scores = warpgroup_mma_wait(0, deps=[summing, weights, scores])
            rings.free(values.ring, use)
            weights = units.as_left_operand(scores, total, DTYPE)
            use, lap = use + 1, lap ^ 1

        following = units.read_next(work, C)
        rings.free(queries.ring, taken)
        summing = _start_values(weights, total, decay, values, use)
        total, weights = warpgroup_mma_wait(0, deps=[summing, weights])
        rings.free(values.ring, use)
        units.store_results(total, row_max, row_sum, results, unit, GROUP * GROUP_ROWS, 0, C)
        unit, taken, use = following, taken + 1, use + 1
