"""`paged_attention`: its argument checks and its launches."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from vllm_plugin.ops.attention.hopper import launch as hopper
from vllm_plugin.ops.attention.kernel import Constants, attention_kernel
from vllm_plugin.ops.attention.merge import merge_kernel
from vllm_plugin.ops.attention.plan import AttentionPlan, Pass, check_lengths, plan_attention
from vllm_plugin.ops.attention.upcast import CacheUpcaster
from vllm_plugin.ops.checks import check_caches, check_tensor
from vllm_plugin.ops.fp8 import Scale, as_stored, can_read_pairs, scale_for
from vllm_plugin.ops.matmul.formats.bits import has_packed_ptx
from vllm_plugin.ops.runtime import Runtime, replaceable, runtime_for
from vllm_plugin.ops.shapes import (
    FLOAT_DTYPES,
    FP8,
    MIN_NORMAL,
    AttentionShape,
    ceil_div,
    padded_head_size,
)

# From here on, the kernel's tanh in fp32 would change a score more than the cap itself does.
_NO_SOFTCAP = 2.0**16


class _Features(NamedTuple):
    """A call's scales and optional features."""

    scale: float
    softcap: float | None
    sinks: torch.Tensor | None
    slopes: torch.Tensor | None
    lse: torch.Tensor | None
    cache_scales: tuple[Scale, Scale]
    out_scales: torch.Tensor | None

    def has_paired_scales(self, heads: int) -> bool:
        return self.out_scales is not None and self.out_scales.shape[1] < heads


def _upcast_inputs(
    runtime: Runtime,
    upcaster: CacheUpcaster,
    k_parts: Sequence[torch.Tensor],
    v_cache: torch.Tensor,
    block_table: torch.Tensor,
    features: _Features,
) -> tuple[Sequence[torch.Tensor], torch.Tensor, torch.Tensor, _Features]:
    """Upcast an FP8 cache, and return the K, V, block table and features that replace its own."""
    scale, (k_scale, v_scale) = features.scale, features.cache_scales
    k_cache, v_cache = upcaster.run(runtime, k_parts[0], v_cache, block_table, v_scale)
    if isinstance(k_scale, float):  # The Gluon kernel takes no KV-cache scales.
        scale, k_scale = scale * k_scale, None
    features = features._replace(scale=scale, cache_scales=(k_scale, None))
    return (k_cache,), v_cache, upcaster.block_table, features


def _launch(
    runtime: Runtime,
    plan: AttentionPlan,
    q_parts: Sequence[torch.Tensor],
    k_parts: Sequence[torch.Tensor],
    v_cache: torch.Tensor,
    block_table: torch.Tensor,
    features: _Features,
    out: torch.Tensor,
) -> None:
    """Launch each pass, on the Gluon kernel where it can run, and then the merges."""
    shape, q, stored = plan.shape, q_parts[0], (k_parts, v_cache, block_table, features)
    nope_size, rope_size = shape.key_parts
    block_d, block_d_rope, block_dv = shape.tile_columns
    for pass_ in plan.passes:
        inputs = _upcast_inputs(runtime, pass_.upcaster, *stored) if pass_.upcaster else stored
        k_parts, v_cache, block_table, features = inputs
        scale, softcap, sinks, slopes, lse, cache_scales, out_scales = features
        k_cache, rope_strides = as_stored(k_parts[0]), k_parts[-1].stride()
        k_strides, v_strides = k_cache.stride(), v_cache.stride()
        rope = (q_parts[-1], as_stored(k_parts[-1]), q_parts[-1].stride()[:2], rope_strides[2])
        buffers, tile = pass_.buffers, pass_.tile
        # A larger tile upcasts into shared memory, so it has no bytes to transpose.
        value_pairs = tile.rows < 64 and not shape.latent and can_read_pairs(v_cache, q.dtype)
        # With native FP8, pairs are upcast in PTX, which only NVIDIA's compiler takes.
        value_pairs = value_pairs and (not runtime.limits.fp8 or has_packed_ptx(runtime.limits))
        strides_of_8 = nope_size % 16 == 8 and nope_size > 8  # as in a head of 72
        if strides_of_8:
            strides = *q.stride()[:2], *out.stride()[:2], k_strides[2], v_strides[2]
            strides_of_8 = math.gcd(*strides) % 8 == 0
        constants = Constants(
            shape.kv_heads, shape.group, nope_size, shape.value_size, shape.window,
            k_cache.shape[1], k_strides[0], k_strides[1], v_strides[0], v_strides[1],
            tile.rows, tile.keys, block_d, block_dv,
            tile.lookahead, tile.unmasked_loop, runtime.limits.fp8,
            shape.latent, rope_size, block_d_rope, rope_strides[0], rope_strides[1],
            buffers.partial_rows, value_pairs, features.has_paired_scales(shape.heads),
            strides_of_8,
        )  # fmt: skip
        arguments = (
            q, k_cache, as_stored(v_cache), out, block_table, sinks, slopes, lse, out_scales,
            pass_.work_tiles, buffers.partials, buffers.partial_lse, scale, softcap, *cache_scales,
            q.stride()[:2], out.stride()[:2], k_strides[2], v_strides[2], block_table.stride(0),
            *(rope if rope_size else (None,) * 4),
        )  # fmt: skip
        num_tiles = pass_.max_work_tiles * shape.kv_heads
        launched = False
        portable = slopes is not None or pass_.members is not None or cache_scales[0] is not None
        if lse is not None or out_scales is not None:
            portable |= not hopper.holds_whole_rows(shape.value_size)
        if tile.hopper_keys and not portable:
            gluon_constants = constants._replace(block_n=tile.hopper_keys)
            copied = q_parts, k_parts, v_cache
            launched = hopper.try_launch(runtime, num_tiles, arguments, gluon_constants, *copied)
        if not launched:
            attention_kernel[(num_tiles,)](
                *arguments, pass_.members, int(pass_.overlap), constants,
                **tile.options, **runtime.launch_options,
            )  # fmt: skip
    split = [pass_ for pass_ in plan.passes if pass_.max_merges]
    for pass_ in split:
        _merge(runtime, shape, pass_, features, out, is_last=pass_ is split[-1])


def _merge(
    runtime: Runtime,
    shape: AttentionShape,
    pass_: Pass,
    features: _Features,
    out: torch.Tensor,
    *,
    is_last: bool,
) -> None:
    """Launch the reduction of one pass's split-KV partials."""
    buffers, merge = pass_.buffers, pass_.buffers.merge_tile
    block_dv, paired = padded_head_size(shape.value_size), features.has_paired_scales(shape.heads)
    block_m, warps = max(merge.rows, 1 + paired), merge.warps
    if features.out_scales is not None:  # Quantising needs whole rows, as the LSE does.
        warps *= max(1, block_dv // merge.columns)
    elif features.lse is None:
        block_dv = min(merge.columns, block_dv)
    programs = ceil_div(pass_.max_rows, block_m) * ceil_div(shape.value_size, block_dv)
    merge_kernel[(programs, shape.kv_heads, pass_.max_merges)](
        out, features.lse, features.out_scales, features.sinks,
        buffers.merges, buffers.partials, buffers.partial_lse, out.stride()[:2], int(is_last),
        KV_HEADS=shape.kv_heads, GROUP=shape.group, VALUE_SIZE=shape.value_size,
        PARTIAL_ROWS=buffers.partial_rows, BLOCK_M=block_m, BLOCK_SPLITS=merge.parts,
        BLOCK_DV=block_dv, PAIRED_SCALES=paired, num_warps=warps, num_stages=1,
        **runtime.launch_options,
    )  # fmt: skip


def _clamp_scale_and_cap(scale: float, softcap: float | None) -> tuple[float, float | None]:
    """Check the scale and the soft cap, and clamp them to the range that fp32 can apply."""
    if not 0 < scale < math.inf:
        raise ValueError(f"scale must be positive and finite, not {scale}")
    scale = max(float(scale), MIN_NORMAL)
    if softcap is None or softcap >= _NO_SOFTCAP:
        return scale, None
    if not softcap > 0:
        raise ValueError(f"softcap must be positive, or None, not {softcap}")
    return scale, max(float(softcap), MIN_NORMAL)


def _check_features(features: _Features, q: torch.Tensor, causal: bool) -> None:
    _, _, sinks, slopes, lse, _, _ = features
    for name, per_head in ("sinks", sinks), ("alibi_slopes", slopes):
        if per_head is not None:
            check_tensor(name, per_head, q.shape[1:2], FLOAT_DTYPES, q.device)
    if slopes is not None and not causal:
        raise ValueError("alibi_slopes needs causal attention")
    if lse is not None:
        check_tensor("log_sums", lse, q.shape[:2], (torch.float32,), q.device)
        if sinks is not None or not lse.is_contiguous():
            raise ValueError("log_sums must be contiguous, and cannot be combined with sinks")


def _check_out_scales(
    out_scales: torch.Tensor, q: torch.Tensor, group: int, runtime: Runtime, unsupported: bool
) -> None:
    tokens, heads, _ = q.shape
    paired = group % 2 == 0 and getattr(out_scales, "shape", None) == (tokens, heads // 2)
    check_tensor("out_scales", out_scales, (tokens, heads >> paired), (torch.float32,), q.device)
    if unsupported or not out_scales.is_contiguous():
        raise ValueError("out_scales must be contiguous, and cannot serve log_sums or absorbed MLA")
    if not runtime.limits.fp8:
        raise ValueError(f"out_scales needs a chip with FP8, not {runtime.limits.arch}")


@replaceable
def paged_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor | None,
    block_table: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    max_query_len: int,
    max_seq_len: int,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    plan: AttentionPlan | None = None,
    out: torch.Tensor | None = None,
    causal: bool = True,
    q_rest: torch.Tensor | None = None,
    k_rest: torch.Tensor | None = None,
    log_sums: torch.Tensor | None = None,
    out_scales: torch.Tensor | None = None,
) -> torch.Tensor:
    """Compute attention for a ragged batch over a paged KV cache, as [tokens, heads, d_v].

    q is [tokens, heads, d], k_cache [blocks, block_size, kv_heads, d], and v_cache likewise with
    d_v. seq_lens includes the new tokens. `window` counts the keys that a query sees, itself
    included. `sinks` and `alibi_slopes` have one entry a head. Rows of no request, or of a request
    without keys, come out as zeros. An FP8 cache is multiplied by its scale; a cache of q's dtype
    ignores it. `plan` comes from `plan_attention`, and is refused if it is stale or was made from
    other tensors; None makes one here.

    For MLA, `q_rest` and `k_rest` hold the rope channels of each query and key. A `v_cache` of
    None makes it absorbed MLA: `k_cache` is the values too, and is read once.

    `log_sums` is fp32 [tokens, heads]: each row's log-sum-exp (LSE) over the keys that `out`
    already covers, or minus infinity for none. The call merges its own keys into both.

    With `out_scales`, which is fp32 [tokens, heads], the output is quantised to FP8, and each
    row's scale is stored there. Where the GQA group size is even, [tokens, heads / 2] gives each
    two neighbouring heads one scale.
    """
    device = q.device
    check_tensor("q", q, (None, None, None), FLOAT_DTYPES, device)
    runtime = runtime_for("q", q)
    latent, v_cache = v_cache is None, k_cache if v_cache is None else v_cache
    check_caches(k_cache, v_cache, q)
    check_lengths(query_start_loc, seq_lens, device)
    tokens, heads, head_size = q.shape
    requests, value_size = seq_lens.shape[0], v_cache.shape[3]
    check_tensor("block_table", block_table, (requests, None), (torch.int32,), device)
    rest_size = 0
    q_parts: Any = (q,)
    k_parts: Any = (k_cache,)
    if q_rest is not None or k_rest is not None:
        q_parts, k_parts = (q, q_rest), (k_cache, k_rest)
        check_tensor("q_rest", q_parts[1], (tokens, heads, None), (q.dtype,), device)
        rest_size = q_parts[1].shape[2]
        check_tensor(
            "k_rest", k_parts[1], (*k_cache.shape[:3], rest_size), (k_cache.dtype,), device
        )
    sizes = heads, k_cache.shape[2], head_size, value_size
    fp8_cache = k_cache.dtype == FP8 if plan is None else plan.shape.fp8_cache
    shape = AttentionShape(*sizes, q.dtype, window, rest_size, latent, fp8_cache)
    if (parts := shape.key_parts)[0] < head_size:
        q_parts, k_parts = q.split_with_sizes(parts, 2), k_cache.split_with_sizes(parts, 3)
    scale, softcap = _clamp_scale_and_cap(scale, softcap)
    k_scale = scale_for(k_cache, "k_scale", k_scale)
    scales = k_scale, k_scale if latent else scale_for(v_cache, "v_scale", v_scale)
    features = _Features(scale, softcap, sinks, alibi_slopes, log_sums, scales, out_scales)
    _check_features(features, q, causal)
    out_dtype = q.dtype
    if out_scales is not None:
        _check_out_scales(out_scales, q, shape.group, runtime, latent or log_sums is not None)
        out_dtype = FP8
    if out is None:
        out = q.new_empty((tokens, heads, value_size), dtype=out_dtype)
    else:
        check_tensor("out", out, (tokens, heads, value_size), (out_dtype,), device)

    if plan is None:
        plan = plan_attention(
            query_start_loc,
            seq_lens,
            shape,
            num_tokens=tokens,
            max_query_len=max_query_len,
            max_seq_len=max_seq_len,
            causal=causal,
        )
    else:
        plan.check_layer(shape, tokens, requests, causal, device, k_cache.shape[1])
        plan.check_current(query_start_loc, seq_lens, block_table)
    _launch(runtime, plan, q_parts, k_parts, v_cache, block_table, features, as_stored(out))
    return out
