"""What the recurrent kernels and those for prompts share: inputs, history, gates and norms.

A request's history is the last inputs of its convolution, which come before its token 0.
"""

import triton
import triton.language as tl

from vllm_plugin.ops.activation.kernels import sigmoid
from vllm_plugin.ops.linear_attention.plan import TARGETS, read_record, read_sources


@triton.jit
def head_columns(
    head, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """Return where a value head's q, k, v and z start in a row of qkvz, and its b and a in ba."""
    key_head, member = head // GROUP, head % GROUP
    if INTERLEAVED:
        q = key_head * (2 * K + 2 * GROUP * V)
        v, b = q + 2 * K + member * V, key_head * (2 * GROUP) + member
        columns = q, q + K, v, v + GROUP * V, b, b + GROUP
    else:
        q, v = key_head * K, 2 * KEY_HEADS * K + head * V
        HEADS: tl.constexpr = KEY_HEADS * GROUP
        columns = q, q + KEY_HEADS * K, v, v + HEADS * V, head, head + HEADS
    return columns


@triton.jit
def head_lanes(
    head, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Lay a value head's q, k and v side by side, in parts of BLOCK lanes, with a fourth to spare.

    Return each lane's part, and as a tuple its column of qkvz, its channel, and whether it has one.
    """
    part, dim = tl.arange(0, 4 * BLOCK) // BLOCK, tl.arange(0, 4 * BLOCK) % BLOCK
    q_at, k_at, v_at, _, _, _ = head_columns(head, KEY_HEADS, GROUP, K, V, INTERLEAVED)
    column = tl.where(part == 0, q_at, tl.where(part == 1, k_at, v_at)) + dim
    q_at, k_at, v_at, _, _, _ = head_columns(head, KEY_HEADS, GROUP, K, V, False)
    channel = tl.where(part == 0, q_at, tl.where(part == 1, k_at, v_at)) + dim
    return part, (column, channel, ((part < 2) & (dim < K)) | ((part == 2) & (dim < V)))


@triton.jit
def locate_part(
    part, dim, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """Return the columns, channels and mask of one head, counting all q, all k and then all v."""
    is_query, is_value = part < KEY_HEADS, part >= 2 * KEY_HEADS
    head = tl.where(is_value, part - 2 * KEY_HEADS, part % KEY_HEADS * GROUP)
    q_at, k_at, v_at, _, _, _ = head_columns(head, KEY_HEADS, GROUP, K, V, INTERLEAVED)
    column = tl.where(is_value, v_at, tl.where(is_query, q_at, k_at)) + dim
    channel = tl.where(is_value, 2 * KEY_HEADS * K + head * V, part * K) + dim
    return column, channel, dim < tl.where(is_value, V, K)


@triton.jit
def locate_inputs(record_ptr, qkvz_ptr, history_ptr, strides):
    """Return where a request's inputs are. `strides` are qkvz's first, and the history's three."""
    start, _, _ = read_record(record_ptr)
    _, block, skipped = read_sources(record_ptr)
    history_ptr += block * strides[1] + skipped * strides[2]
    return qkvz_ptr + start * strides[0], history_ptr, block > 0


@triton.jit
def load_inputs(inputs, strides, column, channel, token, mask, WIDTH: tl.constexpr):
    """Load inputs of the convolution. Negative tokens are in the history."""
    qkvz_ptr, history_ptr, has_history = inputs
    history_ptr += (token + (WIDTH - 1)) * strides[2] + channel * strides[3]
    old = tl.load(history_ptr, mask & (token < 0) & has_history, other=0.0)
    qkvz_ptr += token.to(tl.int64) * strides[0] + column
    new = tl.load(qkvz_ptr, mask & (token >= 0), other=0.0)  # `other=old` would wait for that.
    return tl.where(token < 0, old.to(new.dtype), new)


@triton.jit
def convolve(
    inputs, strides, conv_ptr, column, channel, is_lane, token, is_token, WIDTH: tl.constexpr
):
    """Apply the causal convolution and SiLU."""
    acc = 0.0
    for tap in tl.static_range(WIDTH):
        earlier = token + (tap + 1 - WIDTH)
        x = load_inputs(inputs, strides, column, channel, earlier, is_lane & is_token, WIDTH)
        weight = tl.load(conv_ptr + channel * WIDTH + tap, is_lane, other=0.0)
        acc += x.to(tl.float32) * weight.to(tl.float32)
    return acc * sigmoid(acc)


@triton.jit
def load_next_history(record_ptr, inputs, strides, lanes, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    """Return a request's next history and its mask. With drafts it serves whichever stand."""
    _, count, has_drafts = read_record(record_ptr)
    column, channel, is_lane = lanes
    token = tl.where(has_drafts, 1, count) - (WIDTH - 1) + tl.arange(0, ROWS)[:, None]
    mask = (token < count) & is_lane[None, :]
    return load_inputs(inputs, strides, column[None, :], channel[None, :], token, mask, WIDTH), mask


@triton.jit
def locate_next_history(record_ptr, history_ptr, strides, channel, ROWS: tl.constexpr):
    """Point to a request's next history, [ROWS, channels], and say whether it has a block."""
    block, row = tl.load(record_ptr + TARGETS).to(tl.int64), tl.arange(0, ROWS)[:, None]
    history_ptr += block * strides[1] + row * strides[2] + channel[None, :] * strides[3]
    return history_ptr, block > 0


@triton.jit
def l2_normalise(x):
    return x * tl.rsqrt(tl.sum(x * x, axis=-1, keep_dims=True) + 1e-6)


@triton.jit
def load_gates(b_ptr, a_ptr, mask, a_log_ptr, dt_bias_ptr, beta_scale):
    """Return beta, and the logarithm of the state's decay. Both are 0 outside `mask`."""
    beta = beta_scale * sigmoid(tl.load(b_ptr, mask, other=0.0).to(tl.float32))
    a = tl.load(a_ptr, mask, other=0.0).to(tl.float32) + tl.load(dt_bias_ptr).to(tl.float32)
    small = tl.exp(-tl.abs(a))
    log1p = tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    log_decay = -tl.exp(tl.load(a_log_ptr).to(tl.float32)) * (tl.maximum(a, 0.0) + log1p)
    # The bound leaves nothing of a state either, and keeps sums over a chunk accurate.
    return tl.where(mask, beta, 0.0), tl.where(mask, tl.maximum(log_decay, -30.0), 0.0)


@triton.jit
def rms_normalise(x, eps, V: tl.constexpr):
    return x * tl.rsqrt(tl.sum(x * x, axis=-1, keep_dims=True) / V + eps)


@triton.jit
def output_gain(z, norm_ptrs, mask, GATE: tl.constexpr):
    """Return what multiplies the normalised output: the norm's weight, and the gate."""
    z = z.to(tl.float32)
    gain = tl.load(norm_ptrs, mask, other=0.0).to(tl.float32) * sigmoid(z)
    return gain * z if GATE == "silu" else gain


@triton.jit
def state_offsets(head, values, K: tl.constexpr, V: tl.constexpr, BLOCK_K: tl.constexpr):
    """Return the offsets of some rows of a head's [V, K] state within its block, and their mask."""
    value, key = values[:, None], tl.arange(0, BLOCK_K)[None, :]
    return head * (V * K) + value * K + key, (value < V) & (key < K)
