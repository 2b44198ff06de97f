"""What the recurrent kernel and those for prompts share: inputs, history, gates and norms.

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
def locate_inputs(record_ptr, qkvz_ptr, qkvz_stride, history_ptr, history_strides):
    """Return where a request's inputs are, for `load_inputs`."""
    start, _, _ = read_record(record_ptr)
    _, block, skipped = read_sources(record_ptr)
    history_ptr += block * history_strides[0] + skipped * history_strides[1]
    return qkvz_ptr + start * qkvz_stride, history_ptr, block > 0


@triton.jit
def load_inputs(
    inputs, qkvz_stride, history_strides, column, channel, token, mask,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Load one head of the inputs at [rows, 1] tokens. Negative ones are in the history."""
    qkvz_ptr, history_ptr, has_history = inputs
    dim = tl.arange(0, BLOCK)[None, :]
    history_ptr += (token + (WIDTH - 1)) * history_strides[1] + (channel + dim) * history_strides[2]
    old = tl.load(history_ptr, mask & (dim < SIZE) & (token < 0) & has_history, other=0.0)
    qkvz_ptr += token.to(tl.int64) * qkvz_stride + column + dim
    return tl.load(qkvz_ptr, mask & (dim < SIZE) & (token >= 0), old.to(qkvz_ptr.dtype.element_ty))


@triton.jit
def history_tokens(count, has_drafts, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr):
    """Return the tokens of the next history, [rows, 1]. With drafts it serves whichever stand."""
    return tl.where(has_drafts, 1, count) - (WIDTH - 1) + tl.arange(0, BLOCK_ROWS)[:, None]


@triton.jit
def store_history(
    record_ptr, history_ptr, history_strides, channel, values, mask, SIZE: tl.constexpr
):
    """Store one head of a request's next history."""
    block = tl.load(record_ptr + TARGETS).to(tl.int64)
    row, dim = tl.arange(0, values.shape[0])[:, None], tl.arange(0, values.shape[1])[None, :]
    history_ptr += block * history_strides[0] + row * history_strides[1]
    mask = mask & (dim < SIZE) & (block > 0)
    tl.store(history_ptr + (channel + dim) * history_strides[2], values, mask)


@triton.jit
def l2_normalise(x):
    return x * tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) + 1e-6)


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
def gated_norm(out, z, norm_ptr, eps, GATE: tl.constexpr, V: tl.constexpr):
    """Apply RMSNorm to rows of one head, and multiply by the gate."""
    dim = tl.arange(0, out.shape[1])[None, :]
    out, z = out.to(tl.float32), z.to(tl.float32)
    out *= tl.rsqrt(tl.sum(out * out, axis=1, keep_dims=True) / V + eps)
    out *= tl.load(norm_ptr + dim, dim < V, other=0.0).to(tl.float32) * sigmoid(z)
    return out * z if GATE == "silu" else out


@triton.jit
def state_offsets(
    head, K: tl.constexpr, V: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr
):
    """Return the offsets of a head's [V, K] state within its block, and their mask."""
    value, key = tl.arange(0, BLOCK_V)[:, None], tl.arange(0, BLOCK_K)[None, :]
    return head * (V * K) + value * K + key, (value < V) & (key < K)
