"""The Gluon kernel's entry point: its shared memory, pipelines and warp specialisation."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_plugin.ops.attention.hopper import mla, pipeline
from vllm_plugin.ops.attention.hopper.pipeline import WARP_GROUP_THREADS, WGMMA_M
from vllm_plugin.ops.attention.hopper.prefill import consume
from vllm_plugin.ops.attention.hopper.producer import CachePart, Operand, QueryPart, produce
from vllm_plugin.ops.attention.hopper.work_tiles import Outputs, make_scheduler
from vllm_plugin.ops.pdl import pdl_wait_and_trigger

# Three warp groups share an SM's registers, at 168 a thread on average. The producer gets what the
# consumers leave.
OPTIONS = {"num_warps": 4, "maxnreg": 168}
_STAGES = gl.constexpr(2)


@gluon.jit
def _qk_part(q_ptr, q_strides, k_ptr, k_strides, SIZE: gl.constexpr, C: gl.constexpr):
    """Allocate shared memory for SIZE channels of the queries and of the keys."""
    DTYPE: gl.constexpr = q_ptr.dtype.element_ty
    q_smem = pipeline.allocate_tiles(DTYPE, 1 if C.absorbed else 2, WGMMA_M, SIZE)
    k_smem = pipeline.allocate_tiles(DTYPE, _STAGES, C.block_n, SIZE)
    return QueryPart(q_smem, q_ptr, q_strides), CachePart(k_smem, k_ptr, *k_strides)


@gluon.jit(
    do_not_specialize=["table_stride"],
    do_not_specialize_on_alignment=["table_ptr", "lse_ptr", "out_scales_ptr"],
)
def hopper_attention_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, table_ptr, sinks_ptr, slopes_ptr, lse_ptr,
    out_scales_ptr, work_tiles_ptr, partials_ptr, partial_lse_ptr, scale, softcap, k_scale, v_scale,
    q_strides, out_strides, k_head_stride, v_head_stride, table_stride,
    q_rope_ptr, k_rope_ptr, q_rope_strides, k_rope_head_stride,
    C: gl.constexpr, USE_PDL: gl.constexpr,
):  # fmt: skip
    """Compute a pass's work tiles with one producer and two consumer warp groups.

    The arguments are the portable kernel's, without `members_ptr` and `overlap`.
    """
    SIZE: gl.constexpr = C.head_size // 2 if C.absorbed else C.head_size
    k_strides = k_head_stride, C.k_block_stride, C.k_token_stride
    q, k = _qk_part(q_ptr, q_strides, k_ptr, k_strides, SIZE, C)
    q_parts, k_parts = (q,), (k,)
    if C.rope_size:
        strides = k_rope_head_stride, C.rope_block_stride, C.rope_token_stride
        q_rope, k_rope = _qk_part(q_rope_ptr, q_rope_strides, k_rope_ptr, strides, C.rope_size, C)
        q_parts, k_parts = (q, q_rope), (k, k_rope)  # type: ignore[assignment]
    if C.absorbed:
        q_half, k_half = _qk_part(q_ptr + SIZE, q_strides, k_ptr + SIZE, k_strides, SIZE, C)
        q_parts, k_parts = (q, q_half, q_rope), (k, k_half, k_rope)  # type: ignore[assignment]
    queries = Operand(pipeline.make_pipeline(0, 1, WARP_GROUP_THREADS + 1, 2), q_parts)
    keys = Operand(pipeline.make_pipeline(1, _STAGES, WARP_GROUP_THREADS, 2), k_parts)
    scheduler = make_scheduler(work_tiles_ptr, C)
    table, scaling = (table_ptr, table_stride), (scale, softcap)
    outputs = Outputs(
        out_ptr, out_strides, lse_ptr, out_scales_ptr, sinks_ptr, partials_ptr, partial_lse_ptr
    )
    REGISTERS: gl.constexpr = 224 if C.value_size == 256 else 216
    pdl_wait_and_trigger(USE_PDL)

    if C.absorbed:
        exchange = mla.make_exchange(q_ptr.dtype.element_ty, C)
        gl.warp_specialize(
            [
                (produce, (scheduler, queries, keys, None, table, C)),
                (mla.consume_first_half, (scheduler, queries, keys, exchange, scaling, outputs, C)),
                (mla.consume_second_half, (scheduler, queries, keys, exchange, outputs, C)),
            ],
            [4, 4],
            [REGISTERS, REGISTERS],
        )
    else:
        v_smem = pipeline.allocate_tiles(q_ptr.dtype.element_ty, _STAGES, C.block_n, C.value_size)
        v = CachePart(v_smem, v_ptr, v_head_stride, C.v_block_stride, C.v_token_stride)
        values = Operand(pipeline.make_pipeline(2, _STAGES, WARP_GROUP_THREADS, 2), (v,))
        gl.warp_specialize(
            [
                (produce, (scheduler, queries, keys, values, table, C)),
                (consume, (scheduler, queries, keys, values, scaling, outputs, 0, C)),
                (consume, (scheduler, queries, keys, values, scaling, outputs, 1, C)),
            ],
            [4, 4],
            [REGISTERS, REGISTERS],
        )
