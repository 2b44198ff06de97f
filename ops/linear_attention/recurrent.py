"""The whole layer in one kernel, token by token: for decode steps and their drafts."""

import triton
import triton.language as tl

from vllm_plugin.ops.linear_attention.plan import SHORT, TARGETS, TOKENS, read_record, read_sources
from vllm_plugin.ops.linear_attention.steps import (
    convolve,
    head_columns,
    head_lanes,
    l2_normalise,
    load_gates,
    load_next_history,
    locate_inputs,
    output_gain,
    rms_normalise,
    state_offsets,
    store_history,
)
from vllm_plugin.ops.pdl import pdl_wait_and_trigger


@triton.jit
def _is_last_of_group(semaphore_ptr, GROUP: tl.constexpr):
    """Tell whether every value head of a key head has now read the history of its q and k."""
    tl.debug_barrier()  # One thread announces the loads of all.
    is_last = tl.full([], True, tl.int1)
    if GROUP > 1:
        is_last = tl.atomic_add(semaphore_ptr, 1, sem="acq_rel") == GROUP - 1
        tl.store(semaphore_ptr, 0, is_last)
    return is_last


@triton.jit(do_not_specialize=["num_tokens"])
def recurrent_delta_net_kernel(
    qkvz_ptr, ba_ptr, conv_ptr, a_log_ptr, dt_bias_ptr, norm_ptr, history_ptr, states_ptr, out_ptr,
    counts_ptr, records_ptr, semaphores_ptr, num_tokens, eps, beta_scale,
    strides, ba_stride, states_stride,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr, RECORD: tl.constexpr, GATE: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_ROWS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Take each short request through one value head at a time, and zero the padding tokens."""
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    program, programs, dim = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    lane = tl.arange(0, 4 * BLOCK)
    pdl_wait_and_trigger(USE_PDL)

    num_short, first_padding = tl.load(counts_ptr + SHORT), tl.load(counts_ptr + TOKENS)
    for item in range(program, num_short * HEADS, programs):
        record_ptr, head = records_ptr + item // HEADS * RECORD, item % HEADS
        start, count, has_drafts = read_record(record_ptr)
        source, _, _ = read_sources(record_ptr)
        offsets, in_state = state_offsets(head, tl.arange(0, BLOCK), K, V, BLOCK)
        state = tl.load(states_ptr + source * states_stride + offsets, in_state & (source > 0), 0.0)
        state = state.to(tl.float32)  # [values, keys]

        _, _, _, z_at, b_at, a_at = head_columns(head, KEY_HEADS, GROUP, K, V, INTERLEAVED)
        lanes = head_lanes(head, KEY_HEADS, GROUP, K, V, INTERLEAVED, BLOCK)
        inputs = locate_inputs(record_ptr, qkvz_ptr, history_ptr, strides)
        history, is_kept = load_next_history(record_ptr, inputs, strides, lanes, WIDTH, BLOCK_ROWS)
        for index in range(count):
            row = start + index
            is_gate = (lanes[0] == 3) & (lane % BLOCK < V)
            z = tl.load(qkvz_ptr + row * strides[0] + z_at + lane % BLOCK, is_gate, other=0.0)
            gains = output_gain(z, norm_ptr + lane % BLOCK, is_gate, GATE)
            gates_ptr = ba_ptr + row * ba_stride
            beta, log_decay = load_gates(
                gates_ptr + b_at, gates_ptr + a_at, index < count, a_log_ptr + head,
                dt_bias_ptr + head, beta_scale,
            )  # fmt: skip
            qkv = convolve(
                inputs, strides, conv_ptr, lanes[1], lanes[2], lanes[3], index, True, WIDTH
            )
            if index == count - 1:
                is_last = _is_last_of_group(semaphores_ptr + item // GROUP, GROUP)
                store_history(record_ptr, history_ptr, strides, lanes, history, is_kept, is_last)

            parts = tl.reshape(tl.where(is_gate, gains, qkv), [2, 2, BLOCK])
            q_and_k, v_and_gain = tl.split(parts.permute(2, 1, 0))
            q, k = tl.split(q_and_k)
            v, gain = tl.split(v_and_gain)
            q, k = l2_normalise(q[None, :]) * K**-0.5, l2_normalise(k[None, :])
            state *= tl.exp(log_decay)
            state += beta * (v[:, None] - tl.sum(state * k, axis=1, keep_dims=True)) * k
            target = tl.load(record_ptr + TARGETS + tl.where(has_drafts, index, 0)).to(tl.int64)
            is_stored = (target > 0) & (has_drafts | (index == count - 1))
            tl.store(states_ptr + target * states_stride + offsets, state, in_state & is_stored)
            out = rms_normalise(tl.sum(state * q, axis=1), eps, V) * gain
            tl.store(out_ptr + (row * HEADS + head) * V + dim, out, dim < V)

    for padding in range(first_padding * HEADS + program, num_tokens * HEADS, programs):
        tl.store(out_ptr + tl.cast(padding, tl.int64) * V + dim, 0.0, dim < V)
