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
from vllm_plugin.ops.pdl import follow_previous_kernel
from vllm_plugin.ops.runtime import Runtime, replaceable, runtime_for
from vllm_plugin.ops.shapes import FLOAT_DTYPES, ceil_div, next_power_of_2


@triton.jit
def find_angles(positions_ptr, token, exists, cos_sin_ptr, cos_sin_stride, num_positions):
    """Returns where each token's row of the table begins, and whether the table has that row."""
    position = tl.load(positions_ptr + token, exists, other=-1).to(tl.int64)
    return cos_sin_ptr + position * cos_sin_stride, (position >= 0) & (position < num_positions)


@triton.jit
def norm_and_rotate(
    heads_ptr, exists, angles, weight_ptr, norm, copy_ptr, copied, copy_scale,
    HEAD_SIZE: tl.constexpr, PAIRS: tl.constexpr, NEOX: tl.constexpr,
    PAIR_COLUMNS: tl.constexpr, REST_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Change [ROWS, 1] heads in place, and also store the `copied` ones at `copy_ptr`.

    A head is the first and second members of its rotated pairs, then a rest that is not rotated.
    """
    pair = tl.arange(0, PAIR_COLUMNS)[None, :]
    first_at = pair if NEOX else 2 * pair
    second_at = pair + PAIRS if NEOX else 2 * pair + 1
    rest_at = 2 * PAIRS + tl.arange(0, REST_COLUMNS)[None, :]
    is_pair, is_rest = pair < PAIRS, rest_at < HEAD_SIZE
    HAS_REST: tl.constexpr = 2 * PAIRS < HEAD_SIZE

    first = tl.load(heads_ptr + first_at, exists & is_pair, other=0.0).to(tl.float32)
    second = tl.load(heads_ptr + second_at, exists & is_pair, other=0.0).to(tl.float32)
    angles_ptr, in_table = angles
    cos = tl.load(angles_ptr + pair, in_table & is_pair, other=float("nan")).to(tl.float32)
    sin = tl.load(angles_ptr + PAIRS + pair, in_table & is_pair).to(tl.float32)
    if HAS_REST:
        rest = tl.load(heads_ptr + rest_at, exists & is_rest, other=0.0).to(tl.float32)

    if weight_ptr is not None:
        eps, offset = norm
        squares = tl.sum(first * first + second * second, axis=1, keep_dims=True)
        if HAS_REST:
            squares += tl.sum(rest * rest, axis=1, keep_dims=True)
        inverse_rms = tl.rsqrt(squares / HEAD_SIZE + eps)
        first *= inverse_rms * (tl.load(weight_ptr + first_at, is_pair).to(tl.float32) + offset)
        second *= inverse_rms * (tl.load(weight_ptr + second_at, is_pair).to(tl.float32) + offset)
        if HAS_REST:
            rest *= inverse_rms * (tl.load(weight_ptr + rest_at, is_rest).to(tl.float32) + offset)
            tl.store(heads_ptr + rest_at, rest, exists & is_rest)

    first, second = first * cos - second * sin, second * cos + first * sin
    tl.store(heads_ptr + first_at, first, exists & is_pair)
    tl.store(heads_ptr + second_at, second, exists & is_pair)
    if copy_ptr is not None:
        store_cached(copy_ptr + first_at, first, copied & is_pair, copy_scale)
        store_cached(copy_ptr + second_at, second, copied & is_pair, copy_scale)
        if HAS_REST:
            store_cached(copy_ptr + rest_at, rest, copied & is_rest, copy_scale)


@triton.jit(do_not_specialize=["num_tokens", "num_positions", "num_blocks"])
def _rotary_kernel(
    positions_ptr, cos_sin_ptr, q_ptr, k_ptr, q_weight_ptr, k_weight_ptr, num_tokens, norm,
    cos_sin_stride, num_positions, q_strides, k_strides,
    v_ptr, k_cache_ptr, v_cache_ptr, slots_ptr, v_strides, k_cache_strides, v_cache_strides,
    k_scale, v_scale, num_blocks,
    BLOCK_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, V_COLUMNS: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
    PAIRS: tl.constexpr, NEOX: tl.constexpr, ROWS: tl.constexpr,
    PAIR_COLUMNS: tl.constexpr, REST_COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """The first programs take the query heads, the others the KV heads."""
    program = tl.program_id(0)
    query_programs = tl.cdiv(num_tokens * HEADS, ROWS)
    follow_previous_kernel(DEPENDENT)

    if program < query_programs:
        token, head, exists = head_rows(program, num_tokens, HEADS, ROWS)
        angles = find_angles(
            positions_ptr, token, exists, cos_sin_ptr, cos_sin_stride, num_positions
        )
        norm_and_rotate(
            q_ptr + token * q_strides[0] + head * q_strides[1], exists,
            angles, q_weight_ptr, norm, None, None, None,
            HEAD_SIZE, PAIRS, NEOX, PAIR_COLUMNS, REST_COLUMNS,
        )  # fmt: skip
    elif k_ptr is not None:
        token, head, exists = head_rows(program - query_programs, num_tokens, KV_HEADS, ROWS)
        angles = find_angles(
            positions_ptr, token, exists, cos_sin_ptr, cos_sin_stride, num_positions
        )
        keys = k_ptr + token * k_strides[0] + head * k_strides[1]
        if slots_ptr is None:
            norm_and_rotate(
                keys, exists, angles, k_weight_ptr, norm, None, None, None,
                HEAD_SIZE, PAIRS, NEOX, PAIR_COLUMNS, REST_COLUMNS,
            )  # fmt: skip
        else:
            slot = load_slots(slots_ptr, token, exists, num_blocks, BLOCK_SIZE)
            values = v_ptr + token * v_strides[0] + head * v_strides[1]
            cached_keys = cache_rows(k_cache_ptr, k_cache_strides, slot, head, BLOCK_SIZE)
            cached_values = cache_rows(v_cache_ptr, v_cache_strides, slot, head, BLOCK_SIZE)
            norm_and_rotate(
                keys, exists, angles, k_weight_ptr, norm, cached_keys, slot >= 0, k_scale,
                HEAD_SIZE, PAIRS, NEOX, PAIR_COLUMNS, REST_COLUMNS,
            )  # fmt: skip
            copy_rows(values, cached_values, slot >= 0, v_scale, VALUE_SIZE, V_COLUMNS)


class _CacheWrite(NamedTuple):
    """The kernel's arguments for the cache write, in its order. The defaults write nothing."""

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
    norm: tuple[float, float],  # eps, and the offset of the weights
    write: _CacheWrite,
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
        cos_sin_cache.stride(0), num_positions, q.stride()[:2],
        None if k is None else k.stride()[:2],
        *write, V_COLUMNS=next_power_of_2(write.value_size),
        HEADS=heads, KV_HEADS=kv_heads, HEAD_SIZE=head_size, PAIRS=rotary_dim // 2, NEOX=bool(neox),
        ROWS=tile.rows, PAIR_COLUMNS=next_power_of_2(rotary_dim // 2),
        REST_COLUMNS=next_power_of_2(head_size - rotary_dim),
        num_warps=tile.warps, **runtime.launch_options,
    )  # fmt: skip


def check_rotation(
    positions: torch.Tensor, q: torch.Tensor, k: torch.Tensor | None, cos_sin_cache: torch.Tensor
) -> Runtime:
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
    runtime = check_rotation(positions, q, k, cos_sin_cache)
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
    neox: bool = True,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> None:
    """In one launch: `rms_norm` of each head that has a weight, `rotary_embedding`, and
    `write_kv_cache`. q and k change in place."""
    runtime = check_rotation(positions, q, k, cos_sin_cache)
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
    _launch(runtime, positions, q, k, cos_sin_cache, neox, (q_weight, k_weight), norm, write)
