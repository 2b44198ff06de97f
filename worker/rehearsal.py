"""The ops that an engine will call, called on meta tensors so that they can be compiled early.

It goes by the config, before there is a model or a cache. A variant that it misses costs time at
start-up, where the warm-up steps compile it. The exception is MLA that rounds to FP8: those steps
expand its keys in one round, and only this reaches the kernels for several.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import pad_vocab_size
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores

from vllm_plugin import ops
from vllm_plugin.attention.metadata import make_workspace, plan_batch
from vllm_plugin.compat.batch import Batch
from vllm_plugin.compat.config import FP8_CACHES
from vllm_plugin.models.coverage import describe
from vllm_plugin.models.description import Experts, Family, Latent
from vllm_plugin.models.dimensions import attention_shapes, product_shapes
from vllm_plugin.ops.matmul import fused_quant
from vllm_plugin.ops.matmul.activation_quant import empty_quantised, quantise_activations
from vllm_plugin.ops.matmul.dispatch import matmul
from vllm_plugin.ops.matmul.epilogue import Epilogue
from vllm_plugin.ops.matmul.formats.base import CHUNK, count_groups
from vllm_plugin.ops.matmul.hopper.tiles import MAX_M_BUCKET
from vllm_plugin.ops.matmul.input_norm import InputNorm
from vllm_plugin.ops.matmul.mla_values import quantise_latent_values
from vllm_plugin.ops.quantised import weights
from vllm_plugin.ops.shapes import FP8, M_BUCKETS, powers_of_2

_MOST_LOGPROBS = 20  # vLLM's default limit


def _meta(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _cache(config: VllmConfig, heads: int, width: int) -> torch.Tensor:
    cache = config.cache_config
    stored = FP8 if cache.cache_dtype in FP8_CACHES else config.model_config.dtype
    return _meta(stored, 2, cache.block_size, heads, width)


def _weight(config: VllmConfig, *shape: int, plain: bool = False) -> Any:
    """A tensor, or a `QuantisedWeight` in the format of most layers."""
    dtype, scheme = config.model_config.dtype, getattr(config.quant_config, "scheme", None)
    if plain or scheme is None or shape[-1] % 16:  # The layer says what is wrong with a shape.
        return _meta(dtype, *shape)
    groups = (*shape[:-1], count_groups(shape[-1], scheme.group))
    if scheme.kind == "fp8":
        scales = _meta(torch.float32, *groups)
        return weights.fp8_weight(_meta(FP8, *shape), scales, fp8_inputs=scheme.fp8_inputs)
    codes, zeros = _meta(torch.uint8, *shape), _meta(torch.uint8, *groups) if scheme.zeros else None
    return weights.int4_weight(codes, _meta(dtype, *groups), zeros, scheme.group)


def _prefers_block_scales(config: VllmConfig, name: str, rows: int) -> bool:
    columns, depth, dtype, *_ = product_shapes(config)[name]
    weight = _weight(config, columns, depth)
    return not torch.is_tensor(weight) and fused_quant.prefers_block_scales(
        weight, _meta(dtype, rows, depth)
    )


def _attention_group(config: VllmConfig, family: Family, *rows: int) -> int | None:
    """The inputs of o_proj that share a scale, if attention rounds for any such batch."""
    if not any(_prefers_block_scales(config, "o_proj", each) for each in rows):
        return None
    if family.latent:
        return CHUNK if family.latent.value_size == CHUNK else None
    shape = attention_shapes(config)[0]
    return fused_quant.attention_scale_group(shape.head_size, shape.group)


def _long_and_short(tokens: int = 300) -> Batch:
    """It takes both passes."""
    starts, lengths, table = (_meta(torch.int32, *size) for size in ((3,), (2,), (2, 16)))
    return Batch(starts, lengths, table, tokens, 0, 0).unbounded()


def _attention(config: VllmConfig, family: Family) -> None:
    """In vLLM's default cache layout."""
    tokens = min(300, config.scheduler_config.max_num_batched_tokens)
    index = _meta(torch.int64, tokens)
    for shape in attention_shapes(config) if tokens > 1 else ():
        size, dtype, counts = shape.head_size, shape.dtype, [shape.heads, *2 * [shape.kv_heads]]
        q, k, v = _meta(dtype, tokens, sum(counts), size).split(counts, 1)
        cache = _cache(config, shape.kv_heads, 2 * size)
        k_cache, v_cache = cache.chunk(2, 3)
        shape = replace(shape, fp8_cache=cache.dtype == FP8)
        batch, workspace = _long_and_short(tokens), make_workspace(config, shape, q.device)
        scales: list[torch.Tensor | None] = [None]
        if group := _attention_group(config, family, M_BUCKETS[-1], tokens):
            scales.append(_meta(torch.float32, tokens, shape.heads * size // group))
        for shares, out_scales in itertools.product((False, True), scales):
            ops.paged_attention(
                q, k_cache, v_cache, **batch.arguments(), scale=1.0, window=shape.window,
                softcap=family.attention_cap, out_scales=out_scales,
                plan=plan_batch(replace(batch, cascade=shares), workspace),
            )  # fmt: skip
        if not family.ropes:
            continue
        weight = _meta(dtype, size) if family.qk_norm else None
        ops.norm_rotate_and_cache(
            index, q, k, v, _meta(torch.float32, 1, size), k_cache, v_cache, index,
            q_weight=weight, k_weight=weight,
        )  # fmt: skip


def _latent_attention(config: VllmConfig, family: Family, latent: Latent) -> None:
    """Absorbed, then expanded, as `attention/mla/layer.py` lays them out."""
    heads = config.model_config.get_num_attention_heads(config.parallel_config)
    dtype, block_size = config.model_config.dtype, config.cache_config.block_size
    q, q_rest = _meta(dtype, 300, heads, latent.plain + latent.rotated).split(
        [latent.plain, latent.rotated], 2
    )
    cache = _cache(config, 1, latent.rank + latent.rotated)
    latents, rotated = cache.split([latent.rank, latent.rotated], 3)
    index, table = _meta(torch.int64, 300), _meta(torch.float32, 1, latent.rotated)
    new, gain = _meta(dtype, 300, cache.shape[3]), _meta(dtype, latent.rank)
    ops.write_latent_cache(index, q_rest, new, gain, table, cache[:, :, 0], index, neox=family.neox)
    expanded = _meta(dtype, 2, block_size, heads, latent.plain + latent.value_size)
    batch = _long_and_short().arguments()
    attend: Callable[..., Any] = partial(ops.paged_attention, **batch, scale=1.0, q_rest=q_rest)
    absorbed = attend(_meta(dtype, 300, heads, latent.rank), latents, None, k_rest=rotated)
    k, v = expanded.split([latent.plain, latent.value_size], 3)
    k_rest = cache.to(dtype)[..., latent.rank :].expand(-1, -1, heads, -1)
    attend(q, k, v, k_rest=k_rest, log_sums=_meta(torch.float32, 300, heads))
    if group := _attention_group(config, family, M_BUCKETS[-1], 300):
        out = quantise_activations(_meta(dtype, 300, heads * group), group)
        attend(q, k, v, k_rest=k_rest, out_scales=out.scales)
        weight = _meta(dtype, heads, latent.rank, group)
        quantise_latent_values(absorbed, weight, out.codes, out.scales)
    kv_b_proj = _weight(config, heads * (latent.plain + latent.value_size), latent.rank)
    for rows in () if torch.is_tensor(kv_b_proj) else powers_of_2(block_size, MAX_M_BUCKET):
        keys = _meta(dtype, rows, latent.rank + latent.rotated)
        ops.quantised_linear(keys[:, : latent.rank], kv_b_proj)


def _products(config: VllmConfig, family: Family) -> None:
    biased = {"qkv_proj": family.qkv_bias, "o_proj": family.output_bias}
    biased |= dict.fromkeys(("gate_up_proj", "down_proj"), family.mlp_bias)
    adds: tuple[str, ...] = ("o_proj", "down_proj", "shared down_proj")
    if config.parallel_config.tensor_parallel_size > 1 or family.output_norms:
        adds = ()
    # Quantised and invariant products have a tile for each doubling.
    larger = powers_of_2(M_BUCKETS[-1] + 1, config.scheduler_config.max_num_batched_tokens)
    groups: dict[tuple[str, int], int | None] = {}  # by the products and rows that come rounded
    for name, (columns, depth, dtype, norm, gated) in product_shapes(config).items():
        weight = _weight(config, columns, depth, plain=name in ("router", "lm_head"))
        product: Callable[..., object] = ops.quantised_linear
        if isinstance(weight, torch.Tensor):
            product = partial(ops.linear, settled_weight=True, unrounded=name == "router")
        bias = _meta(dtype, columns) if biased.get(name) else None
        gain, offset = _meta(dtype, depth) if norm else None, float(family.norm == "1 + w")
        activation = family.activation if gated else None
        for rows in (*M_BUCKETS, *larger):
            x = _meta(dtype, rows, depth)
            add_to = _meta(dtype, rows, columns) if name in adds else None
            if activation and _prefers_block_scales(config, name.replace("gate_up", "down"), rows):
                fused = InputNorm(gain, offset=offset)
                epilogue = Epilogue(bias, activation, quantise=True)
                if not torch.is_tensor(matmul(x, weight, epilogue, fused)):
                    groups[name.replace("gate_up", "down"), rows] = CHUNK
                    continue
            if name == "o_proj":
                groups[name, rows] = _attention_group(config, family, rows)
            if group := groups.get((name, rows)):
                x_rounded = empty_quantised(x, rows, depth, group)
                matmul(x_rounded, weight, Epilogue(bias, residual=add_to))
            else:
                options = {"norm_weight": gain, "norm_offset": offset, "activation": activation}
                product(x, weight, bias, **options, add_to=add_to)


def _experts(config: VllmConfig, experts: Experts) -> None:
    if config.parallel_config.tensor_parallel_size > 1:
        return
    dtype, outer = config.model_config.dtype, config.model_config.hf_config.hidden_size
    w13 = _weight(config, experts.count, 2 * experts.inner_size, outer)
    w2 = _weight(config, experts.count, outer, experts.inner_size)
    run = ops.fused_experts if isinstance(w2, torch.Tensor) else ops.quantised_experts
    for power in range(config.scheduler_config.max_num_batched_tokens.bit_length()):
        x, picks = _meta(dtype, 1 << power, outer), (1 << power, experts.top_k)
        run(x, w13, w2, _meta(torch.float32, *picks), _meta(torch.int32, *picks), add_to=x)


def _sampling(config: VllmConfig) -> None:
    model = config.model_config
    vocabulary = model.get_vocab_size()
    logits = _meta(model.head_dtype, 2, pad_vocab_size(vocabulary))[:, :vocabulary]
    floats, index = _meta(torch.float32, 2), _meta(torch.int64, 2)
    for values in logits, _meta(torch.float32, 2, vocabulary):  # the second is after penalties
        settings = floats, _meta(torch.int32, 2), floats, index
        ops.sample(values, *settings, index, min_p=floats, slots=index)
    ops.log_probabilities(logits, index[:, None])
    # vLLM's kernel for prompt log-probabilities has variants by their number, and warms up one.
    for count in range(_MOST_LOGPROBS + 1):
        compute_topk_scores(logits, min(count, vocabulary), index)


def rehearse(config: VllmConfig) -> None:
    """The kernels that take longest to compile come first."""
    if family := describe(config.model_config):
        _attention(config, family)
        if family.latent and config.model_config.use_mla:
            _latent_attention(config, family, family.latent)
    if config.model_config.runner_type == "generate":
        _sampling(config)
    if family:
        if family.experts:
            _experts(config, family.experts)
        _products(config, family)
