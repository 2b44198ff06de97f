"""Checks of rotary embedding and the KV-cache writes."""

from functools import partial
from typing import Any

import torch

from vllm_plugin import ops
from vllm_plugin.conformance.bench import Bench
from vllm_plugin.conformance.check import Check
from vllm_plugin.ops.samples import make_cos_sin_cache
from vllm_plugin.ops.shapes import FP8

_SLOTS = [46, -1, 5, 16]  # of three blocks, whose last slot must stay as it is
_POSITIONS = [4999, 1, 2051, 16]  # Neither bf16 nor fp16 holds the large ones.


def _cache(bench: Bench, fp8: bool, *token_shape: int) -> torch.Tensor:
    """A block on either side shows a write outside of it."""
    return torch.full((5, 16, *token_shape), torch.nan).to(FP8 if fp8 else bench.dtype)[1:-1]


def _scales() -> list[dict[str, Any]]:
    """List both forms of an FP8 cache's scales. With the second pair, some values saturate."""
    tensors = {"k_scale": torch.tensor([0.25]), "v_scale": torch.tensor([2.0**-8])}
    return [{"k_scale": 0.5, "v_scale": 0.125}, tensors]


def _write_kv_cache(bench: Bench, fp8: bool) -> None:
    _, k, v = bench.randn(4, 9, 128).split_with_sizes([5, 2, 2], 1)
    caches = _cache(bench, fp8, 2, 256).chunk(2, 3)
    for scales in _scales():
        bench.compare(ops.write_kv_cache, k, v, *caches, torch.tensor(_SLOTS), **scales)


def _rotary_embedding(bench: Bench) -> None:
    positions, qk = torch.randint(5000, (19,)), bench.randn(19, 7, 96)
    whole, part = (make_cos_sin_cache(5000, width, "cpu") for width in (96, 24))
    bench.compare(ops.rotary_embedding, positions, qk[:, :5], qk[:, 5:], whole)
    bench.compare(ops.rotary_embedding, positions, qk[:, :5], qk[:, 5:], part, neox=False)
    bench.compare(ops.rotary_embedding, positions, qk, None, whole.to(bench.dtype))


def _norm_rotate_and_cache(bench: Bench, fp8: bool) -> None:
    qkv = bench.randn(4, 9, 128).split_with_sizes([5, 2, 2], 1)
    arguments = (
        torch.tensor(_POSITIONS), *qkv, make_cos_sin_cache(5000, 128, "cpu"),
        *_cache(bench, fp8, 2, 256).chunk(2, 3), torch.tensor(_SLOTS),
    )  # fmt: skip
    norms = {"q_weight": bench.randn(128), "k_weight": bench.randn(128), "norm_offset": 1.0}
    variants: list[dict[str, Any]] = [norms | {"eps": 0.25}, {"neox": False}]
    for options, scales in zip(variants, _scales(), strict=True):
        bench.compare(ops.norm_rotate_and_cache, *arguments, **options, **scales)


def _mrope_and_normalised_values(bench: Bench) -> None:
    """The second layer has no keys of its own."""
    positions, table = torch.randint(5000, (3, 4)), make_cos_sin_cache(5000, 24, "cpu")
    options: dict[str, Any] = {"q_weight": bench.randn(80), "k_weight": bench.randn(80)}
    options |= {"axes": torch.randint(3, (12,)), "norm_values": True}
    for kv_heads in 2, 0:
        qkv = bench.randn(4, 5 + 2 * kv_heads, 80).split_with_sizes([5, kv_heads, kv_heads], 1)
        caches = _cache(bench, False, 2, 160)[:, :, :kv_heads].chunk(2, 3)
        slots = torch.tensor(_SLOTS)
        bench.compare(ops.norm_rotate_and_cache, positions, *qkv, table, *caches, slots, **options)


def _write_latent_cache(bench: Bench, fp8: bool) -> None:
    arguments = (
        torch.tensor(_POSITIONS), bench.randn(4, 3, 192)[..., 128:], bench.randn(4, 576),
        bench.randn(512), make_cos_sin_cache(5000, 64, "cpu"), _cache(bench, fp8, 576),
        torch.tensor(_SLOTS),
    )  # fmt: skip
    bench.compare(ops.write_latent_cache, *arguments, scale=0.125)
    bench.compare(ops.write_latent_cache, *arguments, eps=0.25, neox=True, scale=torch.ones(1) / 2)


CHECKS = [
    Check("rotary_embedding", _rotary_embedding),
    *(
        Check(op, partial(run, fp8=fp8), "FP8 cache" if fp8 else "")
        for op, run in (
            ("write_kv_cache", _write_kv_cache),
            ("norm_rotate_and_cache", _norm_rotate_and_cache),
            ("write_latent_cache", _write_latent_cache),
        )
        for fp8 in (False, True)
    ),
    Check("norm_rotate_and_cache", _mrope_and_normalised_values, "M-RoPE, normalised values"),
]
