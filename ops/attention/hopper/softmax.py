"""From a turn's scores to the weights of its values, in the matrix unit's registers."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vllm_plugin.ops.attention.hopper.pipeline import GROUP_ROWS
from vllm_plugin.ops.attention.softmax import LOG2_E, LOWEST, soft_cap, weigh_logits


@gluon.constexpr_function
def product_layout(columns: int) -> Any:
    """Of a group's [GROUP_ROWS, columns] accumulator."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def zeros(COLUMNS: gl.constexpr):
    return gl.full([GROUP_ROWS, COLUMNS], 0.0, gl.float32, product_layout(COLUMNS))


@gluon.jit
def by_row_of(values, like):
    return gl.convert_layout(values, gl.SliceLayout(1, like.type.layout))


@gluon.jit
def _sums_by_thread(weights):
    """Four threads hold a row. Their sums are joined only when its unit ends."""
    return gl.sum(gl.sum(gl.reshape(weights, [GROUP_ROWS, weights.shape[1] // 8, 4, 2]), 1), 2)


@gluon.jit
def start_rows(C: gl.constexpr):
    """Each row's maximum, and its [GROUP_ROWS, 4] sums, before the first turn."""
    BY_ROW: gl.constexpr = gl.SliceLayout(1, product_layout(C.keys))
    return gl.full([GROUP_ROWS], LOWEST, gl.float32, BY_ROW), _sums_by_thread(zeros(C.keys))


@gluon.jit
def _hide_unseen(scores, unit, first_row, base, C: gl.constexpr):
    LAYOUT: gl.constexpr = scores.type.layout
    first, last = first_row // C.group, (first_row + GROUP_ROWS - 1) // C.group
    some_unseen = base + C.keys > gl.minimum(unit.context + first + 1, unit.end)
    if C.window is not None:
        some_unseen |= base < gl.maximum(unit.context + last - C.window + 1, unit.start)
    if some_unseen:
        row = first_row + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
        in_turn = gl.arange(0, C.keys, gl.SliceLayout(0, LAYOUT))[None, :]
        position = unit.context + row // C.group
        visible = in_turn <= gl.minimum(position, unit.end - 1) - base
        if C.window is not None:
            visible &= in_turn >= gl.maximum(position - C.window + 1, unit.start) - base
        scores = gl.where(visible, scores, float("-inf"))
    return scores


@gluon.jit
def weigh(scores, row_max, sums, logits, unit, first_row, base, C: gl.constexpr):
    """`online_softmax_update` with the keys from `base` on. `logits` is the scale and the cap."""
    scale, softcap = logits
    to_base_2 = scale * LOG2_E
    if softcap is not None:
        scores, to_base_2 = soft_cap(scores * scale, softcap), LOG2_E
    scores = _hide_unseen(scores, unit, first_row, base, C)
    weights, decay, row_max = weigh_logits(scores, to_base_2, row_max)
    sums = sums * by_row_of(decay, sums)[:, None] + _sums_by_thread(weights)
    return weights, decay, row_max, sums


@gluon.jit
def as_left_operand(weights, total):
    return gl.convert_layout(weights, gl.DotOperandLayout(0, total.type.layout, 2))


@gluon.jit
def pack(weights, dtype: gl.constexpr):
    """Two to a word. LLVM would carry 16-bit numbers round a loop singly, and pack them again."""
    even, odd = gl.split(gl.reshape(weights, [GROUP_ROWS, weights.shape[1] // 2, 2]))
    PTX: gl.constexpr = (
        "cvt.rn.f16x2.f32 $0, $2, $1;" if dtype == gl.float16 else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    )
    return gl.inline_asm_elementwise(PTX, "=r,f,f", [even, odd], gl.int32, True, 1)


@gluon.jit
def unpack(words, dtype: gl.constexpr):
    halves = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16))
    return gl.reshape(halves, [GROUP_ROWS, 2 * words.shape[1]]).to(dtype, bitcast=True)
