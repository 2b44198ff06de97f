"""The consumer warp groups of prefill, each of which takes 64 rows of a query tile.

While a consumer computes one K/V step's softmax, the tensor cores run its previous step's PV matmul
and the other consumer's matmuls.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from vllm_plugin.ops.attention.hopper import pipeline, work_tiles
from vllm_plugin.ops.attention.hopper.pipeline import WGMMA_M
from vllm_plugin.ops.attention.hopper.softmax import (
    as_a_operand,
    init_softmax,
    pack,
    softmax_step,
    to_row_layout,
    unpack,
    zeros,
)


@gluon.jit
def issue_qk(queries, keys, step, consumer, C: gl.constexpr):
    """Start the asynchronous QK matmul of one K/V step, over all parts of the channels."""
    # LLVM would otherwise keep an address for every 16 channels of the queries, and spill them.
    consumer = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [consumer], gl.int32, False, 1)
    scores = zeros(C.block_n)
    for index in gl.static_range(len(keys.parts)):
        q = queries.parts[index].smem.index(consumer)
        if keys.pipe.full.shape[0] == 1:
            # A single stage's addresses would spill too. Only consumer 0 reads it.
            k = keys.parts[index].smem.index(consumer)
        else:
            k = keys.parts[index].smem.index(pipeline.stage_of(keys.pipe, step))
        scores = warpgroup_mma(q, k.permute([1, 0]), scores, use_acc=index > 0, is_async=True)
    return scores


@gluon.jit
def _issue_pv(packed, accs, rescale, values, step):
    """Rescale `accs` and start one K/V step's asynchronous PV matmul for each part of the values.

    After those it returns the probabilities, whose registers are in use until they complete.
    """
    rescaled, pending = (), ()  # type: tuple, tuple
    for index in gl.static_range(len(accs)):
        rescaled += (accs[index] * to_row_layout(rescale, accs[index])[:, None],)
    pipeline.consumer_wait(values.pipe, step)
    for index in gl.static_range(len(accs)):
        v = values.parts[index].smem.index(pipeline.stage_of(values.pipe, step))
        probs = as_a_operand(unpack(packed, v.dtype), accs[index])
        pending += (warpgroup_mma(probs, v, rescaled[index], is_async=True),)
    return pending + (probs,)  # noqa: RUF005 (Triton has no star in a tuple.)


@gluon.jit
def consume(
    scheduler, queries, keys, values, scaling, outputs, CONSUMER: gl.constexpr, C: gl.constexpr
):
    """Compute one consumer's rows of each work tile."""
    DTYPE: gl.constexpr = keys.parts[0].smem.dtype
    ROW_OFFSET: gl.constexpr = CONSUMER * WGMMA_M
    PARTS: gl.constexpr = len(values.parts)
    tile, q_step, step = work_tiles.first_tile(scheduler, C), 0, 0
    while tile.id < scheduler.num_tiles:
        first_row = tile.first_row + ROW_OFFSET
        start_n, steps = work_tiles.kv_steps(tile, C)
        accs = ()  # type: tuple
        for index in gl.static_range(PARTS):
            accs += (zeros(values.parts[index].smem.shape[2]),)
        row_max, sums = init_softmax(C)

        pipeline.consumer_wait(queries.pipe, q_step)
        pipeline.consumer_wait(keys.pipe, step)
        scores = warpgroup_mma_wait(0, deps=[issue_qk(queries, keys, step, CONSUMER, C)])
        pipeline.consumer_release(keys.pipe, step)
        scores, rescale, row_max, sums = softmax_step(
            scores, row_max, sums, scaling, tile, first_row, start_n, C
        )
        packed = pack(scores, DTYPE)
        for _ in range(1, steps):
            start_n += C.block_n
            pipeline.consumer_wait(keys.pipe, step + 1)
            qk = issue_qk(queries, keys, step + 1, CONSUMER, C)
            pv = _issue_pv(packed, accs, rescale, values, step)
            scores = warpgroup_mma_wait(PARTS, deps=[qk])
            pipeline.consumer_release(keys.pipe, step + 1)
            scores, rescale, row_max, sums = softmax_step(
                scores, row_max, sums, scaling, tile, first_row, start_n, C
            )
            # This passes at once. Its branch keeps ptxas from moving the wait before the softmax.
            pipeline.consumer_wait(values.pipe, step)
            done = warpgroup_mma_wait(0, deps=pv + (scores,))  # noqa: RUF005
            accs, scores = done[:PARTS], done[PARTS + 1]
            pipeline.consumer_release(values.pipe, step)
            packed, step = pack(scores, DTYPE), step + 1

        next_tile = work_tiles.receive_tile(scheduler, C)
        pipeline.consumer_release(queries.pipe, q_step)
        accs = warpgroup_mma_wait(0, deps=_issue_pv(packed, accs, rescale, values, step))[:PARTS]
        pipeline.consumer_release(values.pipe, step)
        row_sum = gl.sum(sums, 1)
        for index in gl.static_range(PARTS):
            work_tiles.store_output(
                accs[index], row_max, row_sum, outputs, tile, ROW_OFFSET, index * C.block_dv, C
            )
        tile, q_step, step = next_tile, q_step + 1, step + 1
