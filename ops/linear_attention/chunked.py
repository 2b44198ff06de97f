"""The layer for prompts, a chunk of tokens at a time, on tensor cores.

Let S be the state before a chunk, d[t] its decay up to token t, and D[t, s] = d[t] / d[s]. The
values that the chunk writes to the state are u = M (v - d k S^T), with the triangular
M = (I + beta tril(D k k^T, -1))^-1 beta, and its output is d q S^T + tril(D q k^T) u.

Two kernels compute, for all chunks at once, whatever does not depend on S. The third goes through
each prompt's chunks in turn, with S in registers. It is the only serial one, so the output's norm
and gate are left to a fourth.

The matmuls' operands are fp16 in a bf16 model too. In a run of equal tokens the terms of u nearly
cancel, and with bf16's three fewer bits a head can be off by a tenth.
"""

import triton
import triton.language as tl

from vllm_plugin.ops.linear_attention.plan import (
    CHUNKS,
    PROMPTS,
    TARGETS,
    read_record,
    read_sources,
)
from vllm_plugin.ops.linear_attention.steps import (
    convolve,
    head_columns,
    head_lanes,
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
from vllm_plugin.ops.pdl import pdl_wait_and_trigger

# v, and so S and u, are held this much smaller, so that fp16 reaches 1e6. What it then loses, below
# 1e-6, is lost beside the output norm's epsilon anyway. All other operands are at most 4.
_HEADROOM = tl.constexpr(16.0)


@triton.jit
def _read_chunk(chunk_ptr, records_ptr, RECORD: tl.constexpr, CHUNK: tl.constexpr):
    """Return a chunk's prompt, its tokens there, their rows in the batch, and which exist."""
    record_ptr = records_ptr + tl.load(chunk_ptr) * RECORD
    start, count, _ = read_record(record_ptr)
    token = tl.load(chunk_ptr + 1) + tl.arange(0, CHUNK)
    return record_ptr, token, start + token, token < count


@triton.jit
def _load_head(rows_ptr, column, mask, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    dim = tl.arange(0, BLOCK)[None, :]
    return tl.load(rows_ptr[:, None] + column + dim, mask[:, None] & (dim < SIZE), other=0.0)


@triton.jit
def convolve_chunks_kernel(
    qkvz_ptr, conv_ptr, history_ptr, qkv_ptr, counts_ptr, records_ptr, chunks_ptr, strides,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr, RECORD: tl.constexpr, CHUNK: tl.constexpr,
    BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Write the convolved q, k and v, with q and k normalised, one head of a chunk at a time."""
    PARTS: tl.constexpr = KEY_HEADS * (2 + GROUP)
    CHANNELS: tl.constexpr = KEY_HEADS * (2 * K + GROUP * V)
    dim = tl.arange(0, BLOCK)[None, :]
    pdl_wait_and_trigger(USE_PDL)

    for item in range(tl.program_id(0), tl.load(counts_ptr + CHUNKS) * PARTS, tl.num_programs(0)):
        chunk_ptr, part = chunks_ptr + item // PARTS * 2, item % PARTS
        record_ptr, token, row, is_real = _read_chunk(chunk_ptr, records_ptr, RECORD, CHUNK)
        inputs = locate_inputs(record_ptr, qkvz_ptr, history_ptr, strides)
        is_query, is_value = part < KEY_HEADS, part >= 2 * KEY_HEADS
        column, channel, is_lane = locate_part(part, dim, KEY_HEADS, GROUP, K, V, INTERLEAVED)
        is_token = is_real[:, None]
        x = convolve(
            inputs, strides, conv_ptr, column, channel, is_lane, token[:, None], is_token, WIDTH
        )
        if is_value:
            x /= _HEADROOM
        else:
            x = l2_normalise(x) * tl.where(is_query, K**-0.5, 1.0)
        tl.store(qkv_ptr + row[:, None] * CHANNELS + channel, x, is_lane & is_token)


@triton.jit
def _invert_unit_lower(lower, dtype: tl.constexpr):
    """Invert I + `lower`, doubling the diagonal blocks whose inverse is known."""
    CHUNK: tl.constexpr = lower.shape[0]
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    apart = row ^ column  # below 2 ** n within a block of that size
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0)).to(dtype)
    for level in tl.static_range(1, 8):
        if (1 << level) < CHUNK:
            corners = tl.where(apart >> level == 1, -lower, 0.0).to(dtype)
            corners = tl.dot(corners, inverse, input_precision="ieee").to(dtype)
            inverse += tl.dot(inverse, corners, input_precision="ieee").to(dtype)
    return inverse


@triton.jit
def solve_chunks_kernel(
    qkv_ptr, ba_ptr, a_log_ptr, dt_bias_ptr, matrices_ptr, decays_ptr,
    counts_ptr, records_ptr, chunks_ptr, beta_scale, ba_stride,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    INTERLEAVED: tl.constexpr, RECORD: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """Write each token's row of M and of tril(D q k^T), and its decays from and to the state."""
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = KEY_HEADS * (2 * K + GROUP * V)
    index = tl.arange(0, CHUNK)
    pdl_wait_and_trigger(USE_PDL)

    for item in range(tl.program_id(0), tl.load(counts_ptr + CHUNKS) * HEADS, tl.num_programs(0)):
        chunk_ptr, head = chunks_ptr + item // HEADS * 2, item % HEADS
        _, _, row, is_real = _read_chunk(chunk_ptr, records_ptr, RECORD, CHUNK)
        rows_ptr = qkv_ptr + row * CHANNELS
        q = _load_head(rows_ptr, head // GROUP * K, is_real, K, BLOCK)
        k = _load_head(rows_ptr, (KEY_HEADS + head // GROUP) * K, is_real, K, BLOCK)
        _, _, _, _, b_at, a_at = head_columns(head, KEY_HEADS, GROUP, K, V, INTERLEAVED)
        gates_ptr = ba_ptr + row * ba_stride
        beta, log_decay = load_gates(
            gates_ptr + b_at, gates_ptr + a_at, is_real, a_log_ptr + head, dt_bias_ptr + head,
            beta_scale,
        )  # fmt: skip
        log_decay = tl.cumsum(log_decay, 0)
        at = (row * HEADS + head) * 2
        tl.store(decays_ptr + at, tl.exp(log_decay), is_real)
        tl.store(decays_ptr + at + 1, tl.exp(tl.min(log_decay) - log_decay), is_real)

        is_causal = index[:, None] >= index[None, :]
        between = tl.exp(tl.where(is_causal, log_decay[:, None] - log_decay[None, :], -1e4))
        matrix_ptrs, mask = matrices_ptr + at[:, None] * CHUNK + index[None, :], is_real[:, None]
        tl.store(matrix_ptrs + CHUNK, tl.dot(q, k.T, input_precision="ieee") * between, mask)
        lower = tl.dot(k, k.T, input_precision="ieee") * between * beta[:, None]
        inverse = _invert_unit_lower(lower, k.dtype)
        tl.store(matrix_ptrs, inverse.to(tl.float32) * beta[None, :], mask)


@triton.jit
def scan_chunks_kernel(
    qkvz_ptr, qkv_ptr, matrices_ptr, decays_ptr, history_ptr, states_ptr, out_ptr,
    counts_ptr, records_ptr, strides, states_stride,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr, RECORD: tl.constexpr, CHUNK: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_ROWS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Carry BLOCK_V rows of one value head's state through a prompt, and write their output.

    Every matmul is transposed, so that what depends on the state is its left operand, which tensor
    cores take from registers.
    """
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = KEY_HEADS * (2 * K + GROUP * V)
    PARTS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    dtype: tl.constexpr = qkv_ptr.dtype.element_ty
    index = tl.arange(0, CHUNK)
    pdl_wait_and_trigger(USE_PDL)

    items = tl.load(counts_ptr + PROMPTS) * HEADS * PARTS
    for item in range(tl.program_id(0), items, tl.num_programs(0)):
        record_ptr, head = records_ptr + item // (HEADS * PARTS) * RECORD, item // PARTS % HEADS
        start, count, _ = read_record(record_ptr)
        source, _, _ = read_sources(record_ptr)
        value = item % PARTS * BLOCK_V + tl.arange(0, BLOCK_V)
        offsets, in_state = state_offsets(head, value, K, V, BLOCK)
        state = tl.load(states_ptr + source * states_stride + offsets, in_state & (source > 0), 0.0)
        state = state.to(tl.float32) / _HEADROOM  # [values, keys]
        q_channel, k_channel, v_channel, _, _, _ = head_columns(head, KEY_HEADS, GROUP, K, V, False)

        for first in range(0, count, CHUNK):
            # With one 64-bit base and constant offsets, the addresses take few registers.
            row, left = start + first, count - first
            rows_ptr, is_real = qkv_ptr + row * CHANNELS + index * CHANNELS, index < left
            base, at = (row * HEADS + head) * 2, index * (HEADS * 2)
            matrix_ptrs, decay_ptr = matrices_ptr + base * CHUNK + at * CHUNK, decays_ptr + base
            is_value = is_real[:, None] & (value < V)[None, :]
            q = _load_head(rows_ptr, q_channel, is_real, K, BLOCK)
            k = _load_head(rows_ptr, k_channel, is_real, K, BLOCK)
            v = tl.load(rows_ptr[:, None] + v_channel + value[None, :], is_value, other=0.0)
            inverse = _load_head(matrix_ptrs, 0, is_real, CHUNK, CHUNK)
            scores = _load_head(matrix_ptrs, CHUNK, is_real, CHUNK, CHUNK)
            from_state = tl.load(decay_ptr + at, is_real, other=0.0)[None, :]
            to_state = tl.load(decay_ptr + at + 1, is_real, other=0.0)[None, :]
            decay = tl.load(decay_ptr + (tl.minimum(left, CHUNK) - 1) * (HEADS * 2))

            rounded = state.to(dtype)
            minus_known = tl.dot(rounded, k.T, input_precision="ieee") * -from_state
            out = tl.dot(rounded, q.T, input_precision="ieee") * from_state  # [values, tokens]
            written = tl.dot(v.T, inverse.T, input_precision="ieee")
            written = tl.dot(minus_known.to(dtype), inverse.T, written, input_precision="ieee")
            out = tl.dot(written.to(dtype), scores.T, out, input_precision="ieee")
            state = tl.dot((written * to_state).to(dtype), k, state * decay, input_precision="ieee")
            out = (out * _HEADROOM).to(out_ptr.dtype.element_ty).T
            out_ptrs = out_ptr + (row * HEADS + head) * V + (index[:, None] * (HEADS * V) + value)
            tl.store(out_ptrs, out, is_value)

        target = tl.load(record_ptr + TARGETS).to(tl.int64)
        state *= _HEADROOM
        tl.store(states_ptr + target * states_stride + offsets, state, in_state & (target > 0))
        if item % PARTS == 0:
            part, lanes = head_lanes(head, KEY_HEADS, GROUP, K, V, INTERLEAVED, BLOCK)
            inputs = locate_inputs(record_ptr, qkvz_ptr, history_ptr, strides)
            rows, is_kept = load_next_history(record_ptr, inputs, strides, lanes, WIDTH, BLOCK_ROWS)
            tl.debug_barrier()  # A prompt that is shorter than the history moves part of it.
            with_keys = head % GROUP == 0  # One value head stores the q and k of its group.
            ptrs, has_block = locate_next_history(
                record_ptr, history_ptr, strides, lanes[1], BLOCK_ROWS
            )
            tl.store(ptrs, rows, is_kept & has_block & ((part == 2) | with_keys)[None, :])


@triton.jit
def gate_chunks_kernel(
    qkvz_ptr, norm_ptr, out_ptr, counts_ptr, records_ptr, chunks_ptr, eps, qkvz_stride,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    INTERLEAVED: tl.constexpr, RECORD: tl.constexpr, GATE: tl.constexpr, CHUNK: tl.constexpr,
    BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Normalise and gate the output in place, one head of a chunk at a time."""
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    dim = tl.arange(0, BLOCK)[None, :]
    pdl_wait_and_trigger(USE_PDL)

    for item in range(tl.program_id(0), tl.load(counts_ptr + CHUNKS) * HEADS, tl.num_programs(0)):
        chunk_ptr, head = chunks_ptr + item // HEADS * 2, item % HEADS
        _, _, row, is_real = _read_chunk(chunk_ptr, records_ptr, RECORD, CHUNK)
        _, _, _, z_at, _, _ = head_columns(head, KEY_HEADS, GROUP, K, V, INTERLEAVED)
        z = _load_head(qkvz_ptr + row * qkvz_stride, z_at, is_real, V, BLOCK)
        out_ptrs = out_ptr + (row[:, None] * HEADS + head) * V + dim
        mask = is_real[:, None] & (dim < V)
        out = tl.load(out_ptrs, mask, other=0.0).to(tl.float32)
        out = rms_normalise(out, eps, V) * output_gain(z, norm_ptr + dim, dim < V, GATE)
        tl.debug_barrier()  # Several warps may read an element, and one writes it.
        tl.store(out_ptrs, out, mask)
