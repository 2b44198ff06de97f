"""The whole layer in one kernel, token by token: for decode steps and their drafts."""

import triton
import triton.language as tl

from vllm_plugin.ops.activation.kernels import sigmoid
from vllm_plugin.ops.linear_attention.plan import SHORT, TARGETS, TOKENS, read_record, read_sources
from vllm_plugin.ops.linear_attention.steps import (
    gated_norm,
    head_columns,
    history_tokens,
    l2_normalise,
    load_gates,
    load_inputs,
    locate_inputs,
    state_offsets,
    store_history,
)
from vllm_plugin.ops.pdl import pdl_wait_and_trigger


@triton.jit
def _convolve(
    inputs, qkvz_stride, history_strides, conv_ptr, column, channel, token,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """Apply the causal convolution and SiLU to one head of one token."""
    tap, dim = tl.arange(0, TAPS)[:, None], tl.arange(0, BLOCK)[None, :]
    x = load_inputs(
        inputs, qkvz_stride, history_strides, column, channel, token + 1 - WIDTH + tap, tap < WIDTH,
        SIZE, BLOCK, WIDTH,
    )  # fmt: skip
    weights = tl.load(conv_ptr + (channel + dim) * WIDTH + tap, (tap < WIDTH) & (dim < SIZE), 0.0)
    x = tl.sum(x.to(tl.float32) * weights.to(tl.float32), axis=0)
    return x * sigmoid(x)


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
    qkvz_stride, ba_stride, history_strides, states_stride,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr, RECORD: tl.constexpr, GATE: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_ROWS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Take each short request through one value head at a time, and zero the padding tokens."""
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    program, programs, dim = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK_V)[None, :]
    pdl_wait_and_trigger(USE_PDL)

    num_short, first_padding = tl.load(counts_ptr + SHORT), tl.load(counts_ptr + TOKENS)
    for item in range(program, num_short * HEADS, programs):
        record_ptr, head = records_ptr + item // HEADS * RECORD, item % HEADS
        start, count, has_drafts = read_record(record_ptr)
        source, _, _ = read_sources(record_ptr)
        offsets, in_state = state_offsets(head, K, V, BLOCK_K, BLOCK_V)
        state = tl.load(states_ptr + source * states_stride + offsets, in_state & (source > 0), 0.0)
        state = state.to(tl.float32)  # [BLOCK_V, BLOCK_K]

        q_at, k_at, v_at, z_at, b_at, a_at = head_columns(head, KEY_HEADS, GROUP, K, V, INTERLEAVED)
        q_channel, k_channel, v_channel, _, _, _ = head_columns(head, KEY_HEADS, GROUP, K, V, False)
        inputs = locate_inputs(record_ptr, qkvz_ptr, qkvz_stride, history_ptr, history_strides)
        kept = history_tokens(count, has_drafts, WIDTH, BLOCK_ROWS)
        is_kept = kept < count
        q_history = load_inputs(
            inputs, qkvz_stride, history_strides, q_at, q_channel, kept, is_kept, K, BLOCK_K, WIDTH
        )
        k_history = load_inputs(
            inputs, qkvz_stride, history_strides, k_at, k_channel, kept, is_kept, K, BLOCK_K, WIDTH
        )
        v_history = load_inputs(
            inputs, qkvz_stride, history_strides, v_at, v_channel, kept, is_kept, V, BLOCK_V, WIDTH
        )
        for index in range(count):
            row = start + index
            z = tl.load(qkvz_ptr + row * qkvz_stride + z_at + dim, dim < V, other=0.0)
            gates_ptr = ba_ptr + row * ba_stride
            beta, log_decay = load_gates(
                gates_ptr + b_at, gates_ptr + a_at, index < count, a_log_ptr + head,
                dt_bias_ptr + head, beta_scale,
            )  # fmt: skip
            q = _convolve(
                inputs, qkvz_stride, history_strides, conv_ptr, q_at, q_channel, index,
                K, BLOCK_K, WIDTH, BLOCK_ROWS,
            )  # fmt: skip
            k = _convolve(
                inputs, qkvz_stride, history_strides, conv_ptr, k_at, k_channel, index,
                K, BLOCK_K, WIDTH, BLOCK_ROWS,
            )  # fmt: skip
            v = _convolve(
                inputs, qkvz_stride, history_strides, conv_ptr, v_at, v_channel, index,
                V, BLOCK_V, WIDTH, BLOCK_ROWS,
            )  # fmt: skip
            if index == count - 1:
                is_last = is_kept & _is_last_of_group(semaphores_ptr + item // GROUP, GROUP)
                store_history(
                    record_ptr, history_ptr, history_strides, q_channel, q_history, is_last, K
                )
                store_history(
                    record_ptr, history_ptr, history_strides, k_channel, k_history, is_last, K
                )
                store_history(
                    record_ptr, history_ptr, history_strides, v_channel, v_history, is_kept, V
                )

            q, k = l2_normalise(q[None, :]) * K**-0.5, l2_normalise(k[None, :])
            state *= tl.exp(log_decay)
            state += beta * (v[:, None] - tl.sum(state * k, axis=1, keep_dims=True)) * k
            target = tl.load(record_ptr + TARGETS + tl.where(has_drafts, index, 0)).to(tl.int64)
            is_stored = (target > 0) & (has_drafts | (index == count - 1))
            tl.store(states_ptr + target * states_stride + offsets, state, in_state & is_stored)
            out = gated_norm(tl.sum(state * q, axis=1)[None, :], z, norm_ptr, eps, GATE, V)
            tl.store(out_ptr + (row * HEADS + head) * V + dim, out, dim < V)

    for padding in range(first_padding * HEADS + program, num_tokens * HEADS, programs):
        tl.store(out_ptr + padding.to(tl.int64) * V + dim, 0.0, dim < V)
