"""Writing keys and values into the paged cache."""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.checks import INDEX_DTYPES, check_caches, check_tensor
from vllm_plugin.ops.fp8 import Scale, as_stored, scale_for, store_cached
from vllm_plugin.ops.pdl import pdl_wait_and_trigger
from vllm_plugin.ops.runtime import replaceable, runtime_for
from vllm_plugin.ops.shapes import FLOAT_DTYPES, ceil_div, next_power_of_2


@triton.jit
def head_rows(program, num_tokens, HEADS: tl.constexpr, BLOCK_M: tl.constexpr):
    """Return the token, head and validity of each of a program's rows, each as [BLOCK_M, 1]."""
    row = program.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    token = row // HEADS
    return token, row % HEADS, token < num_tokens


@triton.jit
def load_slots(slots_ptr, token, valid, num_blocks, BLOCK_SIZE: tl.constexpr):
    """Load each token's KV-cache slot. A slot past the cache's end becomes -1, which is skipped."""
    slot = tl.load(slots_ptr + token, valid, other=-1).to(tl.int64)
    return tl.where(slot < tl.cast(num_blocks, tl.int64) * BLOCK_SIZE, slot, -1)


@triton.jit
def cache_rows(cache_ptr, strides, slot, head, BLOCK_SIZE: tl.constexpr):
    """Return a pointer to each (slot, head). `strides` are a block's, a token's and a head's."""
    block, offset = slot // BLOCK_SIZE, slot % BLOCK_SIZE
    return cache_ptr + block * strides[0] + offset * strides[1] + head * strides[2]


@triton.jit
def copy_rows(source_ptr, target_ptr, row_mask, scale, WIDTH: tl.constexpr, BLOCK_D: tl.constexpr):
    """Copy rows of WIDTH channels into the cache, quantising to FP8 if there is a `scale`."""
    column = tl.arange(0, BLOCK_D)[None, :]
    mask = row_mask & (column < WIDTH)
    store_cached(target_ptr + column, tl.load(source_ptr + column, mask), mask, scale)


@triton.jit(
    do_not_specialize=["num_tokens", "num_blocks"], do_not_specialize_on_alignment=["slots_ptr"]
)
def _write_kv_cache_kernel(
    k_ptr, v_ptr, k_cache_ptr, v_cache_ptr, slots_ptr, num_tokens, num_blocks, k_scale, v_scale,
    k_strides, v_strides, k_cache_strides, v_cache_strides,
    KV_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    token, head, valid = head_rows(tl.program_id(0), num_tokens, KV_HEADS, BLOCK_M)
    pdl_wait_and_trigger(USE_PDL)

    slot = load_slots(slots_ptr, token, valid, num_blocks, BLOCK_SIZE)
    keys = k_ptr + token * k_strides[0] + head * k_strides[1]
    values = v_ptr + token * v_strides[0] + head * v_strides[1]
    cached_keys = cache_rows(k_cache_ptr, k_cache_strides, slot, head, BLOCK_SIZE)
    cached_values = cache_rows(v_cache_ptr, v_cache_strides, slot, head, BLOCK_SIZE)
    copy_rows(keys, cached_keys, slot >= 0, k_scale, HEAD_SIZE, BLOCK_D)
    copy_rows(values, cached_values, slot >= 0, v_scale, VALUE_SIZE, BLOCK_DV)


def check_cache_write(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
) -> None:
    """Check the other arguments of a cache write against `k`, which the caller has checked."""
    tokens, kv_heads, _ = k.shape
    check_caches(k_cache, v_cache, k, kv_heads)
    check_tensor("v", v, (tokens, kv_heads, v_cache.shape[3]), (k.dtype,), k.device)
    check_tensor("slot_mapping", slot_mapping, (tokens,), INDEX_DTYPES, k.device)


@replaceable
def write_kv_cache(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    *,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> None:
    """Store token i at slot_mapping[i] = block * block_size + offset.

    A slot outside the cache, such as -1, is skipped. An FP8 cache stores values divided by its
    scale. A cache of k's dtype ignores the scales.
    """
    check_tensor("k", k, (None, None, None), FLOAT_DTYPES, k.device)
    runtime = runtime_for("k", k)
    check_cache_write(k, v, k_cache, v_cache, slot_mapping)
    if not k.numel():
        return
    tokens, kv_heads, head_size = k.shape
    value_size = v.shape[2]
    count = tokens * kv_heads
    tile = runtime.tiles.rows(max(head_size, value_size), count, runtime.limits, whole=True)
    _write_kv_cache_kernel[(ceil_div(count, tile.rows),)](
        k, v, as_stored(k_cache), as_stored(v_cache), slot_mapping, tokens, k_cache.shape[0],
        scale_for(k_cache, "k_scale", k_scale), scale_for(v_cache, "v_scale", v_scale),
        k.stride()[:2], v.stride()[:2], k_cache.stride()[:3], v_cache.stride()[:3],
        KV_HEADS=kv_heads, BLOCK_SIZE=k_cache.shape[1], HEAD_SIZE=head_size, VALUE_SIZE=value_size,
        BLOCK_M=tile.rows, BLOCK_D=next_power_of_2(head_size), BLOCK_DV=next_power_of_2(value_size),
        num_warps=tile.warps, **runtime.launch_options,
    )  # fmt: skip
