"""The online softmax of one K/V step, in the register layout of the tensor cores' accumulator."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_plugin.ops.attention.hopper.pipeline import WGMMA_M
from vllm_plugin.ops.attention.softmax import LOG2_E, MAX_INIT, soft_cap, softmax_numerators


@gluon.constexpr_function
def acc_layout(columns: int) -> Any:
    """Return the layout of a warp group's [WGMMA_M, columns] accumulator."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def zeros(COLUMNS: gl.constexpr):
    return gl.full([WGMMA_M, COLUMNS], 0.0, gl.float32, acc_layout(COLUMNS))


@gluon.jit
def to_row_layout(values, like):
    """Convert one value a row to the layout that broadcasts over the rows of `like`."""
    return gl.convert_layout(values, gl.SliceLayout(1, like.type.layout))


@gluon.jit
def _sums_by_thread(probs):
    """Sum each row within each of its four threads. Only the epilogue reduces across them."""
    return gl.sum(gl.sum(gl.reshape(probs, [WGMMA_M, probs.shape[1] // 8, 4, 2]), 1), 2)


@gluon.jit
def init_softmax(C: gl.constexpr):
    """Return each row's initial maximum, and its [WGMMA_M, 4] sums by thread."""
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, acc_layout(C.block_n))
    return gl.full([WGMMA_M], MAX_INIT, gl.float32, ROW_LAYOUT), _sums_by_thread(zeros(C.block_n))


@gluon.jit
def _mask_scores(scores, tile, first_row, start_n, C: gl.constexpr):
    """Apply the causal, sliding-window and key-range masks, if this step needs any."""
    LAYOUT: gl.constexpr = scores.type.layout
    first, last = first_row // C.group, (first_row + WGMMA_M - 1) // C.group
    needs_mask = start_n + C.block_n > gl.minimum(tile.context + first + 1, tile.end)
    if C.window is not None:
        needs_mask |= start_n < gl.maximum(tile.context + last - C.window + 1, tile.start)
    if needs_mask:
        row = first_row + gl.arange(0, WGMMA_M, gl.SliceLayout(1, LAYOUT))[:, None]
        offs_n = gl.arange(0, C.block_n, gl.SliceLayout(0, LAYOUT))[None, :]
        position = tile.context + row // C.group
        visible = offs_n <= gl.minimum(position, tile.end - 1) - start_n
        if C.window is not None:
            visible &= offs_n >= gl.maximum(position - C.window + 1, tile.start) - start_n
        scores = gl.where(visible, scores, float("-inf"))
    return scores


@gluon.jit
def softmax_step(scores, row_max, sums, scaling, tile, first_row, start_n, C: gl.constexpr):
    """Apply the soft cap, the mask and the online softmax to the scores of keys from `start_n`."""
    scale, softcap = scaling
    scale_log2 = scale * LOG2_E
    if softcap is not None:
        scores, scale_log2 = soft_cap(scores * scale, softcap), LOG2_E
    scores = _mask_scores(scores, tile, first_row, start_n, C)
    probs, rescale, row_max = softmax_numerators(scores, scale_log2, row_max)
    sums = sums * to_row_layout(rescale, sums)[:, None] + _sums_by_thread(probs)
    return probs, rescale, row_max, sums


@gluon.jit
def as_a_operand(probs, acc):
    """Convert the probabilities to the register layout of the PV matmul's A operand."""
    return gl.convert_layout(probs, gl.DotOperandLayout(0, acc.type.layout, 2))


@gluon.jit
def pack(probs, dtype: gl.constexpr):
    """Round the probabilities to `dtype`, and pack two in each 32-bit register.

    LLVM would otherwise carry 16-bit values round a loop singly, and pack them again.
    """
    even, odd = gl.split(gl.reshape(probs, [WGMMA_M, probs.shape[1] // 2, 2]))
    PTX: gl.constexpr = (
        "cvt.rn.f16x2.f32 $0, $2, $1;" if dtype == gl.float16 else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    )
    return gl.inline_asm_elementwise(PTX, "=r,f,f", [even, odd], gl.int32, True, 1)


@gluon.jit
def unpack(packed, dtype: gl.constexpr):
    halves = gl.join(packed.to(gl.int16), (packed >> 16).to(gl.int16))
    return gl.reshape(halves, [WGMMA_M, 2 * packed.shape[1]]).to(dtype, bitcast=True)
