"""The Gluon kernel's entry point: its shared memory, pipelines and warp specialisation."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_plugin.ops.attention.hopper import pipeline
from vllm_plugin.ops.attention.hopper.pipeline import WARP_GROUP_THREADS, WGMMA_M
from vllm_plugin.ops.attention.hopper.prefill import consume
from vllm_plugin.ops.attention.hopper.producer import CachePart, Operand, QueryPart, produce
from vllm_plugin.ops.attention.hopper.wide import first_half, make_exchange, second_half
from vllm_plugin.ops.attention.hopper.work_tiles import Outputs, make_scheduler
from vllm_plugin.ops.attention.rows import as_multiples_of_8
from vllm_plugin.ops.pdl import pdl_wait_and_trigger

# Three warp groups share an SM's registers, at 168 a thread on average. The producer gets what the
# consumers leave.
OPTIONS = {"num_warps": 4, "maxnreg": 168}


@gluon.jit
def _cache_part(ptr, strides, SIZE: gl.constexpr, STAGES: gl.constexpr, C: gl.constexpr):
    """Allocate shared memory for SIZE channels of the keys or of the values."""
    smem = pipeline.allocate_tiles(ptr.dtype.element_ty, STAGES, C.block_n, SIZE)
    return CachePart(smem, ptr, *strides)


@gluon.jit
def _qk_part(
    q_ptr, q_strides, k_ptr, k_strides, SIZE: gl.constexpr, STAGES: gl.constexpr, C: gl.constexpr
):
    """Allocate shared memory for SIZE channels of the queries and of the keys."""
    TILES: gl.constexpr = 1 if C.value_size == 512 else 2
    q_smem = pipeline.allocate_tiles(q_ptr.dtype.element_ty, TILES, WGMMA_M, SIZE)
    return QueryPart(q_smem, q_ptr, q_strides), _cache_part(k_ptr, k_strides, SIZE, STAGES, C)


@gluon.jit(
    do_not_specialize=["table_stride"],
    do_not_specialize_on_alignment=["table_ptr", "lse_ptr", "out_scales_ptr"],
)
def hopper_attention_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, table_ptr, sinks_ptr, slopes_ptr, lse_ptr,
    out_scales_ptr, work_tiles_ptr, partials_ptr, partial_lse_ptr, scale, softcap, k_scale, v_scale,
    q_strides, out_strides, k_head_stride, v_head_stride, table_stride,
    q_rope_ptr, k_rope_ptr, q_rope_strides, k_rope_head_stride, k_desc, k_rope_desc, v_desc,
    C: gl.constexpr, USE_PDL: gl.constexpr,
):  # fmt: skip
    """Compute a pass's work tiles with one producer and two consumer warp groups.

    The arguments are the portable kernel's, with TMA's descriptors for `members_ptr` and `overlap`.
    """
    WIDE: gl.constexpr = C.value_size == 512  # The consumers divide the channels, not the rows.
    WIDE_GQA: gl.constexpr = WIDE and not C.absorbed
    # Q, K and V of 512 channels take 64 KiB each. K then loads during PV, and V during QK.
    STAGES: gl.constexpr = 1 if WIDE_GQA else 2
    SIZE: gl.constexpr = C.block_d // 2 if WIDE else C.block_d
    if C.strides_of_8:
        q_strides, out_strides = as_multiples_of_8(q_strides), as_multiples_of_8(out_strides)
        k_head_stride, v_head_stride = as_multiples_of_8((k_head_stride, v_head_stride))
    k_strides = k_head_stride, C.k_block_stride, C.k_token_stride
    q, k = _qk_part(q_ptr, q_strides, k_ptr, k_strides, SIZE, STAGES, C)
    q_parts, k_parts = (q,), (k,)
    if C.rope_size:
        strides = k_rope_head_stride, C.rope_block_stride, C.rope_token_stride
        q_rope, k_rope = _qk_part(
            q_rope_ptr, q_rope_strides, k_rope_ptr, strides, C.rope_size, STAGES, C
        )
        q_parts, k_parts = (q, q_rope), (k, k_rope)  # type: ignore[assignment]
    TAIL: gl.constexpr = SIZE if WIDE else C.block_d_tail  # the tile of the channels past SIZE
    if TAIL:
        q_tail, k_tail = _qk_part(q_ptr + SIZE, q_strides, k_ptr + SIZE, k_strides, TAIL, STAGES, C)
        q_parts, k_parts = (q, q_tail), (k, k_tail)  # type: ignore[assignment]
    if C.absorbed:
        q_parts, k_parts = (q, q_tail, q_rope), (k, k_tail, k_rope)  # type: ignore[assignment]
    k_descs, v_descs = (), ()  # type: tuple, tuple
    if C.tma:
        k_descs, v_descs = (k_desc,), (v_desc,)
        if C.rope_size:
            k_descs = k_desc, k_rope_desc
    queries = Operand(pipeline.make_pipeline(0, 1, WARP_GROUP_THREADS + 1, 2), q_parts, ())
    KEY_READERS: gl.constexpr = 1 if WIDE_GQA else 2
    k_pipe = pipeline.make_pipeline(1, STAGES, WARP_GROUP_THREADS, KEY_READERS)
    keys = Operand(k_pipe, k_parts, k_descs)
    scheduler = make_scheduler(work_tiles_ptr, C)
    table, scaling = (table_ptr, table_stride), (scale, softcap)
    outputs = Outputs(
        out_ptr, out_strides, lse_ptr, out_scales_ptr, sinks_ptr, partials_ptr, partial_lse_ptr
    )
    REGISTERS: gl.constexpr = 224 if C.value_size == 256 else 216
    pdl_wait_and_trigger(USE_PDL)

    if not C.absorbed:
        v_strides = v_head_stride, C.v_block_stride, C.v_token_stride
        v_parts = (_cache_part(v_ptr, v_strides, SIZE if WIDE else C.block_dv, STAGES, C),)
        if TAIL:
            v_tail = _cache_part(v_ptr + SIZE, v_strides, TAIL, STAGES, C)
            v_parts = v_parts[0], v_tail  # type: ignore[assignment]
        values = Operand(pipeline.make_pipeline(2, STAGES, WARP_GROUP_THREADS, 2), v_parts, v_descs)
    if WIDE:
        exchange = make_exchange(q_ptr.dtype.element_ty, C)
    if C.absorbed:
        gl.warp_specialize(
            [
                (produce, (scheduler, queries, keys, None, table, C)),
                (first_half, (scheduler, queries, keys, None, exchange, scaling, outputs, C)),
                (second_half, (scheduler, queries, keys, exchange, outputs, C)),
            ],
            [4, 4],
            [REGISTERS, REGISTERS],
        )
    elif WIDE:
        gl.warp_specialize(
            [
                (produce, (scheduler, queries, keys, values, table, C)),
                (first_half, (scheduler, queries, keys, values, exchange, scaling, outputs, C)),
                (second_half, (scheduler, queries, values, exchange, outputs, C)),
            ],
            [4, 4],
            [REGISTERS, REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (produce, (scheduler, queries, keys, values, table, C)),
                (consume, (scheduler, queries, keys, values, scaling, outputs, 0, C)),
                (consume, (scheduler, queries, keys, values, scaling, outputs, 1, C)),
            ],
            [4, 4],
            [REGISTERS, REGISTERS],
        )
