"""The kernel: it lays out shared memory, and gives each group of warps its part."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_plugin.ops.attention.hopper import mla, pipeline
from vllm_plugin.ops.attention.hopper.loader import Cached, Queries, Stream, load_units
from vllm_plugin.ops.attention.hopper.pipeline import GROUP_ROWS, GROUP_THREADS
from vllm_plugin.ops.attention.hopper.prefill import attend_rows
from vllm_plugin.ops.attention.hopper.work_tiles import Results, find_work
from vllm_plugin.ops.pdl import follow_previous_kernel

# Three groups share a multiprocessor's registers: 168 a thread on average, and the loader the rest.
OPTIONS = {"num_warps": 4, "maxnreg": 168}
_SLOTS = gl.constexpr(2)


@gluon.jit
def _key_part(q_ptr, q_strides, k_ptr, k_strides, SIZE: gl.constexpr, C: gl.constexpr):
    DTYPE: gl.constexpr = q_ptr.dtype.element_ty
    q_tiles = pipeline.make_tiles(DTYPE, 1 if C.latent else 2, GROUP_ROWS, SIZE)
    k_tiles = pipeline.make_tiles(DTYPE, _SLOTS, C.keys, SIZE)
    return Queries(q_tiles, q_ptr, q_strides), Cached(k_tiles, k_ptr, *k_strides)


@gluon.jit(
    do_not_specialize=["table_stride"],
    do_not_specialize_on_alignment=["table_ptr", "out_log_sums_ptr", "out_scales_ptr"],
)
def hopper_attention_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, table_ptr, sinks_ptr, slopes_ptr, out_log_sums_ptr,
    out_scales_ptr, items_ptr, partials_ptr, log_sums_ptr, scale, softcap, k_scale, v_scale,
    q_strides, out_strides, k_head_stride, v_head_stride, table_stride,
    q_rest_ptr, k_rest_ptr, q_rest_strides, k_rest_head_stride,
    C: gl.constexpr, DEPENDENT: gl.constexpr,
):  # fmt: skip
    """The arguments are the portable kernel's, but for shared prefixes."""
    SIZE: gl.constexpr = C.head_size // 2 if C.latent else C.head_size
    k_strides = k_head_stride, C.k_block_stride, C.k_token_stride
    q, k = _key_part(q_ptr, q_strides, k_ptr, k_strides, SIZE, C)
    q_parts, k_parts = (q,), (k,)
    if C.rest_size:
        strides = k_rest_head_stride, C.rest_block_stride, C.rest_token_stride
        q_rest, k_rest = _key_part(q_rest_ptr, q_rest_strides, k_rest_ptr, strides, C.rest_size, C)
        q_parts, k_parts = (q, q_rest), (k, k_rest)  # type: ignore[assignment]
    if C.latent:
        q_half, k_half = _key_part(q_ptr + SIZE, q_strides, k_ptr + SIZE, k_strides, SIZE, C)
        q_parts, k_parts = (q, q_half, q_rest), (k, k_half, k_rest)  # type: ignore[assignment]
    queries = Stream(pipeline.make_ring(0, 1, GROUP_THREADS + 1, 2), q_parts)
    keys = Stream(pipeline.make_ring(1, _SLOTS, GROUP_THREADS, 2), k_parts)
    work = find_work(items_ptr, C)
    table, logits = (table_ptr, table_stride), (scale, softcap)
    results = Results(
        out_ptr, out_strides, out_log_sums_ptr, out_scales_ptr, sinks_ptr,
        partials_ptr, log_sums_ptr,
    )  # fmt: skip
    REGISTERS: gl.constexpr = 224 if C.value_size == 256 else 216
    follow_previous_kernel(DEPENDENT)

    if C.latent:
        handover = mla.make_handover(q_ptr.dtype.element_ty, C)
        gl.warp_specialize(
            [
                (load_units, (work, queries, keys, None, table, C)),
                (mla.attend_first_half, (work, queries, keys, handover, logits, results, C)),
                (mla.attend_second_half, (work, queries, keys, handover, results, C)),
            ],
            [4, 4],
            [REGISTERS, REGISTERS],
        )
    else:
        v_tiles = pipeline.make_tiles(q_ptr.dtype.element_ty, _SLOTS, C.keys, C.value_size)
        v = Cached(v_tiles, v_ptr, v_head_stride, C.v_block_stride, C.v_token_stride)
        values = Stream(pipeline.make_ring(2, _SLOTS, GROUP_THREADS, 2), (v,))
        gl.warp_specialize(
            [
                (load_units, (work, queries, keys, values, table, C)),
                (attend_rows, (work, queries, keys, values, logits, results, 0, C)),
                (attend_rows, (work, queries, keys, values, logits, results, 1, C)),
            ],
            [4, 4],
            [REGISTERS, REGISTERS],
        )
