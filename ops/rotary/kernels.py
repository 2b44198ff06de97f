"""Rotary embedding, alone or fused with the Q/K norm before it and the cache write after it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.attention.cache import (
    cache_rows,
    check_cache_write,
    copy_rows,
    head_rows,
    load_slots,
)
from vllm_plugin.ops.checks import INDEX_DTYPES, check_tensor, checked_eps
from vllm_plugin.ops.fp8 import Scale, as_stored, scale_for, store_cached
from vllm_plugin.ops.pdl import pdl_wait_and_trigger
from vllm_plugin.ops.runtime import Runtime, replaceable, runtime_for
from vllm_plugin.ops.shapes import FLOAT_DTYPES, ceil_div, next_power_of_2


@triton.jit
def locate_cos_sin(positions_ptr, token, mask, cos_sin_ptr, cos_sin_stride, num_positions):
    """Return a pointer to each token's row of the cos/sin table, and whether that row exists."""
    position = tl.load(positions_ptr + token, mask, other=-1).to(tl.int64)
    return cos_sin_ptr + position * cos_sin_stride, (position >= 0) & (position < num_positions)


@triton.jit
def norm_and_rotate(
    heads_ptr, mask, cos_sin, weight_ptr, norm, cache_ptr, cache_mask, cache_scale,
    HEAD_SIZE: tl.constexpr, PAIRS: tl.constexpr, NEOX: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr, BLOCK_NOPE: tl.constexpr,
):  # fmt: skip
    """Apply RMSNorm, if there is a weight, and rotary embedding in place to [BLOCK_M, 1] heads.

    Heads in `cache_mask` are also stored at `cache_ptr`. A head is PAIRS rope pairs (x1, x2),
    followed by nope channels, which are not rotated.
    """
    pair = tl.arange(0, BLOCK_PAIRS)[None, :]
    x1_dim = pair if NEOX else 2 * pair
    x2_dim = pair + PAIRS if NEOX else 2 * pair + 1
    nope_dim = 2 * PAIRS + tl.arange(0, BLOCK_NOPE)[None, :]
    is_pair, is_nope = pair < PAIRS, nope_dim < HEAD_SIZE
    HAS_NOPE: tl.constexpr = 2 * PAIRS < HEAD_SIZE

    x1 = tl.load(heads_ptr + x1_dim, mask & is_pair, other=0.0).to(tl.float32)
    x2 = tl.load(heads_ptr + x2_dim, mask & is_pair, other=0.0).to(tl.float32)
    cos_ptr, in_table = cos_sin
    cos = tl.load(cos_ptr + pair, in_table & is_pair, other=float("nan")).to(tl.float32)
    sin = tl.load(cos_ptr + PAIRS + pair, in_table & is_pair).to(tl.float32)
    if HAS_NOPE:
        nope = tl.load(heads_ptr + nope_dim, mask & is_nope, other=0.0).to(tl.float32)

    if weight_ptr is not None:
        eps, offset = norm
        squares = tl.sum(x1 * x1 + x2 * x2, axis=1, keep_dims=True)
        if HAS_NOPE:
            squares += tl.sum(nope * nope, axis=1, keep_dims=True)
        inverse_rms = tl.rsqrt(squares / HEAD_SIZE + eps)
        x1 *= inverse_rms * (tl.load(weight_ptr + x1_dim, is_pair).to(tl.float32) + offset)
        x2 *= inverse_rms * (tl.load(weight_ptr + x2_dim, is_pair).to(tl.float32) + offset)
        if HAS_NOPE:
            nope *= inverse_rms * (tl.load(weight_ptr + nope_dim, is_nope).to(tl.float32) + offset)
            tl.store(heads_ptr + nope_dim, nope, mask & is_nope)

    x1, x2 = x1 * cos - x2 * sin, x2 * cos + x1 * sin
    tl.store(heads_ptr + x1_dim, x1, mask & is_pair)
    tl.store(heads_ptr + x2_dim, x2, mask & is_pair)
    if cache_ptr is not None:
        store_cached(cache_ptr + x1_dim, x1, cache_mask & is_pair, cache_scale)
        store_cached(cache_ptr + x2_dim, x2, cache_mask & is_pair, cache_scale)
        if HAS_NOPE:
            store_cached(cache_ptr + nope_dim, nope, cache_mask & is_nope, cache_scale)


@triton.jit(do_not_specialize=["num_tokens", "num_positions", "num_blocks", "axis_stride"])
def _rotary_kernel(
    positions_ptr, cos_sin_ptr, q_ptr, k_ptr, q_weight_ptr, k_weight_ptr, num_tokens, norm,
    cos_sin_stride, num_positions, axes_ptr, axis_stride, q_strides, k_strides,
    v_ptr, k_cache_ptr, v_cache_ptr, slots_ptr, v_strides, k_cache_strides, v_cache_strides,
    k_scale, v_scale, num_blocks,
    BLOCK_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, BLOCK_DV: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
    PAIRS: tl.constexpr, NEOX: tl.constexpr, NORM_VALUES: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr, BLOCK_NOPE: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Normalise and rotate q and k and, with `slots_ptr`, write k and v to the KV cache.

    The first programs take the query heads, the others the KV heads.
    """
    program = tl.program_id(0)
    query_programs = tl.cdiv(num_tokens * HEADS, BLOCK_M)
    pdl_wait_and_trigger(USE_PDL)

    if axes_ptr is not None:  # Each pair has a position, and so a row of the table, of its own.
        pair = tl.arange(0, BLOCK_PAIRS)[None, :]
        positions_ptr += tl.load(axes_ptr + pair, pair < PAIRS, other=0) * axis_stride
    if program < query_programs:
        token, head, mask = head_rows(program, num_tokens, HEADS, BLOCK_M)
        cos_sin = locate_cos_sin(
            positions_ptr, token, mask, cos_sin_ptr, cos_sin_stride, num_positions
        )
        norm_and_rotate(
            q_ptr + token * q_strides[0] + head * q_strides[1], mask,
            cos_sin, q_weight_ptr, norm, None, None, None,
            HEAD_SIZE, PAIRS, NEOX, BLOCK_PAIRS, BLOCK_NOPE,
        )  # fmt: skip
    elif KV_HEADS > 0:
        token, head, mask = head_rows(program - query_programs, num_tokens, KV_HEADS, BLOCK_M)
        cos_sin = locate_cos_sin(
            positions_ptr, token, mask, cos_sin_ptr, cos_sin_stride, num_positions
        )
        keys = k_ptr + token * k_strides[0] + head * k_strides[1]
        if slots_ptr is None:
            norm_and_rotate(
                keys, mask, cos_sin, k_weight_ptr, norm, None, None, None,
                HEAD_SIZE, PAIRS, NEOX, BLOCK_PAIRS, BLOCK_NOPE,
            )  # fmt: skip
        else:
            slot = load_slots(slots_ptr, token, mask, num_blocks, BLOCK_SIZE)
            values = v_ptr + token * v_strides[0] + head * v_strides[1]
            cached_keys = cache_rows(k_cache_ptr, k_cache_strides, slot, head, BLOCK_SIZE)
            cached_values = cache_rows(v_cache_ptr, v_cache_strides, slot, head, BLOCK_SIZE)
            norm_and_rotate(
                keys, mask, cos_sin, k_weight_ptr, norm, cached_keys, slot >= 0, k_scale,
                HEAD_SIZE, PAIRS, NEOX, BLOCK_PAIRS, BLOCK_NOPE,
            )  # fmt: skip
            if NORM_VALUES:
                dim = tl.arange(0, BLOCK_DV)[None, :]
                is_cached = (slot >= 0) & (dim < VALUE_SIZE)
                v = tl.load(values + dim, is_cached, other=0.0).to(tl.float32)
                v *= tl.rsqrt(tl.sum(v * v, axis=1, keep_dims=True) / VALUE_SIZE + norm[0])
                store_cached(cached_values + dim, v, is_cached, v_scale)
            else:
                copy_rows(values, cached_values, slot >= 0, v_scale, VALUE_SIZE, BLOCK_DV)


class _CacheWrite(NamedTuple):
    """The kernel's KV-cache write arguments, in its order. The defaults write nothing."""

    v: torch.Tensor | None = None
    k_cache: torch.Tensor | None = None
    v_cache: torch.Tensor | None = None
    slots: torch.Tensor | None = None
    v_strides: tuple[int, ...] | None = None
    k_cache_strides: tuple[int, ...] | None = None
    v_cache_strides: tuple[int, ...] | None = None
    k_scale: Scale = None
    v_scale: Scale = None
    num_blocks: int = 0
    block_size: int = 0
    value_size: int = 0


def _launch(
    runtime: Runtime,
    positions: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor | None,
    cos_sin_cache: torch.Tensor,
    neox: bool,
    norm_weights: tuple[torch.Tensor | None, torch.Tensor | None],
    norm: tuple[float, float],  # eps, and the norm weights' offset
    write: _CacheWrite,
    axes: torch.Tensor | None = None,
    norm_values: bool = False,
) -> None:
    tokens, heads, head_size = q.shape
    if not tokens:
        return
    kv_heads = 0 if k is None else k.shape[1]
    num_positions, rotary_dim = cos_sin_cache.shape
    # Each thread holds both members of its pairs, so the tile is sized for half a head.
    tile = runtime.tiles.rows(ceil_div(head_size, 2), tokens * heads, runtime.limits, whole=True)
    programs = ceil_div(tokens * heads, tile.rows) + ceil_div(tokens * kv_heads, tile.rows)
    _rotary_kernel[(programs,)](
        positions, cos_sin_cache, q, k, *norm_weights, tokens, norm,
        cos_sin_cache.stride(0), num_positions, axes, None if axes is None else positions.stride(0),
        q.stride()[:2], None if k is None else k.stride()[:2],
        *write, BLOCK_DV=next_power_of_2(write.value_size),
        HEADS=heads, KV_HEADS=kv_heads, HEAD_SIZE=head_size, PAIRS=rotary_dim // 2, NEOX=bool(neox),
        NORM_VALUES=norm_values, BLOCK_M=tile.rows, BLOCK_PAIRS=next_power_of_2(rotary_dim // 2),
        BLOCK_NOPE=next_power_of_2(head_size - rotary_dim),
        num_warps=tile.warps, **runtime.launch_options,
    )  # fmt: skip


def check_rotary_args(
    positions: torch.Tensor, q: torch.Tensor, k: torch.Tensor | None, cos_sin_cache: torch.Tensor
) -> Runtime:
    """Validate the arguments that all rotary ops share, and return the runtime for q's device."""
    check_tensor("q", q, (None, None, None), FLOAT_DTYPES, q.device)
    runtime = runtime_for("q", q)
    tokens, _, head_size = q.shape
    if k is not None:
        check_tensor("k", k, (tokens, None, head_size), (q.dtype,), q.device)
    check_tensor("positions", positions, (tokens,), INDEX_DTYPES, q.device)
    check_tensor("cos_sin_cache", cos_sin_cache, (None, None), FLOAT_DTYPES, q.device)
    rotary_dim = cos_sin_cache.shape[1]
    if rotary_dim % 2 or not 0 < rotary_dim <= head_size:
        raise ValueError(
            f"cos_sin_cache must have an even width of at most {head_size}, not {rotary_dim}"
        )
    return runtime


@replaceable
def rotary_embedding(
    positions: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor | None,
    cos_sin_cache: torch.Tensor,
    *,
    neox: bool = True,
) -> None:
    """Rotate q and k, both [tokens, heads, d], in place.

    cos_sin_cache is [positions, rotary_dim], cosines first; any scaling is in its values. A head's
    first rotary_dim channels are paired as (i, i + rotary_dim / 2) if `neox`, else (2i, 2i + 1).
    At a position outside the table, those channels become NaN.
    """
    runtime = check_rotary_args(positions, q, k, cos_sin_cache)
    _launch(runtime, positions, q, k, cos_sin_cache, neox, (None, None), (0.0, 0.0), _CacheWrite())


@replaceable
def norm_rotate_and_cache(
    positions: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    *,
    q_weight: torch.Tensor | None = None,
    k_weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
    norm_values: bool = False,
    neox: bool = True,
    axes: torch.Tensor | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> None:
    """Fuse the Q/K `rms_norm`, `rotary_embedding` and `write_kv_cache` into one launch.

    q and k change in place. Each is normalised head by head, and only if it has a weight. With
    `norm_values`, v is cached normalised, without a weight. k and v may have no heads.

    For M-RoPE, `positions` is [axes, tokens], and `axes` names the axis of each rotated pair.
    """
    runtime = check_rotary_args(positions if axes is None else positions[0], q, k, cos_sin_cache)
    if axes is not None:
        check_tensor("axes", axes, (cos_sin_cache.shape[1] // 2,), INDEX_DTYPES, q.device)
    check_cache_write(k, v, k_cache, v_cache, slot_mapping)
    for name, weight in ("q_weight", q_weight), ("k_weight", k_weight):
        if weight is not None:
            check_tensor(name, weight, (q.shape[2],), FLOAT_DTYPES, q.device)
    write = _CacheWrite(
        v, as_stored(k_cache), as_stored(v_cache), slot_mapping,
        v.stride()[:2], k_cache.stride()[:3], v_cache.stride()[:3],
        scale_for(k_cache, "k_scale", k_scale), scale_for(v_cache, "v_scale", v_scale),
        k_cache.shape[0], k_cache.shape[1], v.shape[2],
    )  # fmt: skip
    norm = checked_eps(eps), float(norm_offset)
    weights = q_weight, k_weight
    _launch(runtime, positions, q, k, cos_sin_cache, neox, weights, norm, write, axes, norm_values)
