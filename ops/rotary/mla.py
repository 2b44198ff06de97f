"""MLA's latent norm, rotary embedding and KV-cache write, fused into one kernel."""

import torch
import triton
import triton.language as tl

from vllm_plugin.ops.attention.cache import head_rows, load_slots
from vllm_plugin.ops.checks import INDEX_DTYPES, check_tensor, checked_eps
from vllm_plugin.ops.fp8 import Scale, as_stored, scale_for, store_cached
from vllm_plugin.ops.pdl import pdl_wait_and_trigger
from vllm_plugin.ops.rotary.kernels import check_rotary_args, locate_cos_sin, norm_and_rotate
from vllm_plugin.ops.runtime import replaceable
from vllm_plugin.ops.shapes import FLOAT_DTYPES, FP8, ceil_div, next_power_of_2


@triton.jit(do_not_specialize=["num_tokens", "num_positions", "num_blocks"])
def _latent_cache_kernel(
    positions_ptr, cos_sin_ptr, q_ptr, latent_ptr, weight_ptr, cache_ptr, slots_ptr, num_tokens,
    num_positions, num_blocks, eps, scale, cos_sin_stride, q_strides, latent_stride, cache_strides,
    BLOCK_SIZE: tl.constexpr, HEADS: tl.constexpr, RANK: tl.constexpr, PAIRS: tl.constexpr,
    NEOX: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_RANK: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Rotate the queries' rope channels; normalise, rotate and cache each token's latent.

    The first programs take the query heads, the others the latents.
    """
    program, query_programs = tl.program_id(0), tl.cdiv(num_tokens * HEADS, BLOCK_Q)
    pdl_wait_and_trigger(USE_PDL)

    if program < query_programs:
        query, head, q_mask = head_rows(program, num_tokens, HEADS, BLOCK_Q)
        q_cos_sin = locate_cos_sin(
            positions_ptr, query, q_mask, cos_sin_ptr, cos_sin_stride, num_positions
        )
        norm_and_rotate(
            q_ptr + query * q_strides[0] + head * q_strides[1], q_mask, q_cos_sin,
            None, None, None, None, None, 2 * PAIRS, PAIRS, NEOX, BLOCK_PAIRS, 1,
        )  # fmt: skip
    else:
        token, _, mask = head_rows(program - query_programs, num_tokens, 1, BLOCK_M)
        cos_sin = locate_cos_sin(
            positions_ptr, token, mask, cos_sin_ptr, cos_sin_stride, num_positions
        )
        slot = load_slots(slots_ptr, token, mask, num_blocks, BLOCK_SIZE)
        source, column = latent_ptr + token * latent_stride, tl.arange(0, BLOCK_RANK)[None, :]
        target = cache_ptr + slot // BLOCK_SIZE * cache_strides[0]
        target += slot % BLOCK_SIZE * cache_strides[1]

        x = tl.load(source + column, mask & (column < RANK), other=0.0).to(tl.float32)
        weight = tl.load(weight_ptr + column, column < RANK).to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / RANK + eps) * weight
        store_cached(target + column, x, (slot >= 0) & (column < RANK), scale)
        norm_and_rotate(
            source + RANK, mask, cos_sin,
            None, None, target + RANK, slot >= 0, scale, 2 * PAIRS, PAIRS, NEOX, BLOCK_PAIRS, 1,
        )  # fmt: skip


@replaceable
def write_latent_cache(
    positions: torch.Tensor,
    q_rest: torch.Tensor,
    latent: torch.Tensor,
    norm_weight: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    *,
    eps: float = 1e-6,
    neox: bool = False,
    scale: Scale = None,
) -> None:
    """Normalise and rotate each token's MLA latent, and write it to the KV cache.

    `latent` is [tokens, rank + r] and `cache` [blocks, block_size, rank + r]. A token's first
    `rank` channels go to its slot through `rms_norm`, and its r rope channels through
    `rotary_embedding`. Those r, and the queries' rope part `q_rest` of [tokens, heads, r], are
    also rotated in place.
    """
    runtime, device = check_rotary_args(positions, q_rest, None, cos_sin_cache), q_rest.device
    tokens, heads, rope_dim = q_rest.shape
    check_tensor("cos_sin_cache", cos_sin_cache, (None, rope_dim), FLOAT_DTYPES, device)
    check_tensor("norm_weight", norm_weight, (None,), FLOAT_DTYPES, device)
    rank = norm_weight.shape[0]
    check_tensor("latent", latent, (tokens, rank + rope_dim), (q_rest.dtype,), device)
    check_tensor("cache", cache, (None, None, rank + rope_dim), (q_rest.dtype, FP8), device)
    check_tensor("slot_mapping", slot_mapping, (tokens,), INDEX_DTYPES, device)
    if not tokens:
        return
    block_q = runtime.tiles.rows(rope_dim // 2, tokens * heads, runtime.limits, whole=True).rows
    tile = runtime.tiles.rows(rank, tokens, runtime.limits, whole=True)
    _latent_cache_kernel[(ceil_div(tokens * heads, block_q) + ceil_div(tokens, tile.rows),)](
        positions, cos_sin_cache, q_rest, latent, norm_weight, as_stored(cache), slot_mapping,
        tokens, cos_sin_cache.shape[0], cache.shape[0], checked_eps(eps),
        scale_for(cache, "scale", scale),
        cos_sin_cache.stride(0), q_rest.stride()[:2], latent.stride(0), cache.stride()[:2],
        BLOCK_SIZE=cache.shape[1], HEADS=heads, RANK=rank, PAIRS=rope_dim // 2, NEOX=bool(neox),
        BLOCK_Q=block_q, BLOCK_M=tile.rows, BLOCK_RANK=tile.columns,
        BLOCK_PAIRS=next_power_of_2(rope_dim // 2), num_warps=tile.warps, **runtime.launch_options,
    )  # fmt: skip
