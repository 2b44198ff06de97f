"""The layer token by token, for decode steps and their drafts, in three kernels.

A head's state is 64 KiB, so a batch's decode is bound by memory, and the second kernel does nothing
but stream the states. Each of its programs is one warp with a few rows. In a single kernel, all
programs convolve and normalise at the same time, and memory idles meanwhile: on an H200 that took
1.4 times as long at batch 64, and was no faster at batch 1.

Between the kernels, a short request's tokens have `rows_each` rows of fp32, or with 0, their rows
in the batch.
"""

import triton
import triton.language as tl

from vllm_plugin.ops.linear_attention.plan import SHORT, TARGETS, TOKENS, read_record, read_sources
from vllm_plugin.ops.linear_attention.steps import (
    convolve,
    head_columns,
    l2_normalise,
    load_gates,
    load_next_history,
    locate_inputs,
    locate_next_history,
    locate_part,
    output_gain,
    rms_normalise,
    state_offsets,
)
from vllm_plugin.ops.pdl import pdl_wait_and_trigger, pdl_wait_if_work, touch_in_l2


@triton.jit
def _first_row(request, start, rows_each):
    return tl.where(rows_each > 0, request * rows_each, start)


@triton.jit(do_not_specialize=["rows_each"])
def convolve_tokens_kernel(
    qkvz_ptr, conv_ptr, history_ptr, qkv_ptr, counts_ptr, records_ptr, rows_each, strides,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr, RECORD: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_ROWS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Write the convolved q, k and v, with q and k normalised, and the next history."""
    PARTS: tl.constexpr = KEY_HEADS * (2 + GROUP)
    CHANNELS: tl.constexpr = KEY_HEADS * (2 * K + GROUP * V)
    dim, items = tl.arange(0, BLOCK), tl.load(counts_ptr + SHORT) * PARTS
    for item in range(tl.program_id(0), items, tl.num_programs(0)):
        record_ptr, part = records_ptr + item // PARTS * RECORD, item % PARTS
        start, count, _ = read_record(record_ptr)
        column, channel, is_lane = locate_part(part, dim, KEY_HEADS, GROUP, K, V, INTERLEAVED)
        inputs = locate_inputs(record_ptr, qkvz_ptr, history_ptr, strides)
        if USE_PDL:
            touch_in_l2(conv_ptr + channel * WIDTH, is_lane)
            for row in tl.static_range(WIDTH - 1):
                touch_in_l2(inputs[1] + row * strides[2] + channel * strides[3], is_lane)
        pdl_wait_and_trigger(USE_PDL)

        lanes = column, channel, is_lane
        history, is_kept = load_next_history(record_ptr, inputs, strides, lanes, WIDTH, BLOCK_ROWS)
        qkv_ptrs = qkv_ptr + _first_row(item // PARTS, start, rows_each) * CHANNELS + channel
        for index in range(count):
            x = convolve(inputs, strides, conv_ptr, column, channel, is_lane, index, True, WIDTH)
            scaled = l2_normalise(x) * tl.where(part < KEY_HEADS, K**-0.5, 1.0)
            tl.store(qkv_ptrs, tl.where(part < 2 * KEY_HEADS, scaled, x), is_lane)
            qkv_ptrs += CHANNELS
        tl.debug_barrier()  # Other threads have read the history that one overwrites.
        ptrs, has_block = locate_next_history(record_ptr, history_ptr, strides, channel, BLOCK_ROWS)
        tl.store(ptrs, history, is_kept & has_block)
    pdl_wait_if_work(False, USE_PDL)


@triton.jit(do_not_specialize=["rows_each"])
def update_states_kernel(
    qkv_ptr, ba_ptr, a_log_ptr, dt_bias_ptr, states_ptr, raw_ptr, counts_ptr, records_ptr,
    rows_each, beta_scale, ba_stride, states_stride,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    INTERLEAVED: tl.constexpr, RECORD: tl.constexpr, BLOCK: tl.constexpr, BLOCK_V: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """Carry BLOCK_V rows of one value head's state through a request, and write their output."""
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = KEY_HEADS * (2 * K + GROUP * V)
    PARTS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    key, items = tl.arange(0, BLOCK)[None, :], tl.load(counts_ptr + SHORT) * HEADS * PARTS
    for item in range(tl.program_id(0), items, tl.num_programs(0)):
        request, head = item // (HEADS * PARTS), item // PARTS % HEADS
        record_ptr = records_ptr + request * RECORD
        start, count, has_drafts = read_record(record_ptr)
        source, _, _ = read_sources(record_ptr)
        value = item % PARTS * BLOCK_V + tl.arange(0, BLOCK_V)
        offsets, in_state = state_offsets(head, value, K, V, BLOCK)
        # The kernel before writes no state. The L1 cache may be older than the one before that.
        state_ptrs, has_state = states_ptr + source * states_stride + offsets, source > 0
        state = tl.load(state_ptrs, in_state & has_state, 0.0, cache_modifier=".cg")
        pdl_wait_and_trigger(USE_PDL)

        state = state.to(tl.float32)  # [values, keys]
        q_at, k_at, v_at, _, _, _ = head_columns(head, KEY_HEADS, GROUP, K, V, False)
        _, _, _, _, b_at, a_at = head_columns(head, KEY_HEADS, GROUP, K, V, INTERLEAVED)
        for index in range(count):
            row = _first_row(request, start, rows_each) + index
            q = tl.load(qkv_ptr + row * CHANNELS + q_at + key, key < K, other=0.0)
            k = tl.load(qkv_ptr + row * CHANNELS + k_at + key, key < K, other=0.0)
            v = tl.load(qkv_ptr + row * CHANNELS + v_at + value, value < V, other=0.0)
            target = tl.load(record_ptr + TARGETS + tl.where(has_drafts, index, 0)).to(tl.int64)
            gates_ptr = ba_ptr + (start + index) * ba_stride
            beta, log_decay = load_gates(
                gates_ptr + b_at, gates_ptr + a_at, index < count, a_log_ptr + head,
                dt_bias_ptr + head, beta_scale,
            )  # fmt: skip
            state *= tl.exp(log_decay)
            state += (beta * (v - tl.sum(state * k, axis=1)))[:, None] * k
            is_stored = (target > 0) & (has_drafts | (index == count - 1))
            tl.store(states_ptr + target * states_stride + offsets, state, in_state & is_stored)
            tl.store(raw_ptr + (row * HEADS + head) * V + value, tl.sum(state * q, 1), value < V)
    pdl_wait_if_work(False, USE_PDL)


@triton.jit(do_not_specialize=["rows_each", "num_tokens"])
def gate_tokens_kernel(
    qkvz_ptr, norm_ptr, raw_ptr, out_ptr, counts_ptr, records_ptr, rows_each, num_tokens, eps,
    qkvz_stride,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    INTERLEAVED: tl.constexpr, RECORD: tl.constexpr, GATE: tl.constexpr, BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """Normalise and gate the output, one head of a request at a time, and zero the padding."""
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    program, programs, dim = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    items, first_padding = tl.load(counts_ptr + SHORT) * HEADS, tl.load(counts_ptr + TOKENS)
    for item in range(program, items, programs):
        request, head = item // HEADS, item % HEADS
        start, count, _ = read_record(records_ptr + request * RECORD)
        _, _, _, z_at, _, _ = head_columns(head, KEY_HEADS, GROUP, K, V, INTERLEAVED)
        if USE_PDL:
            touch_in_l2(norm_ptr + dim, (dim < V) & (item == 0))
        pdl_wait_and_trigger(USE_PDL)

        for index in range(count):
            row = _first_row(request, start, rows_each) + index
            raw = tl.load(raw_ptr + (row * HEADS + head) * V + dim, dim < V, other=0.0)
            z = tl.load(qkvz_ptr + (start + index) * qkvz_stride + z_at + dim, dim < V, other=0.0)
            gain = output_gain(z, norm_ptr + dim, dim < V, GATE)
            out_ptrs = out_ptr + ((start + index) * HEADS + head) * V + dim
            tl.store(out_ptrs, rms_normalise(raw, eps, V) * gain, dim < V)

    pdl_wait_and_trigger(USE_PDL)
    for padding in range(first_padding * HEADS + program, num_tokens * HEADS, programs):
        tl.store(out_ptr + tl.cast(padding, tl.int64) * V + dim, 0.0, dim < V)
