"""Checks of LoRA on dense matmuls."""

from functools import partial

import torch

from vllm_plugin import ops
from vllm_plugin.conformance.bench import Bench
from vllm_plugin.conformance.check import Check
from vllm_plugin.conformance.checks.matmuls import fused_options, sample_weight
from vllm_plugin.ops.lora.samples import make_adapters
from vllm_plugin.ops.matmul.formats import int4
from vllm_plugin.ops.samples import assert_matmul_close

_CLOSE = partial(assert_matmul_close, gated=False)
_ROWS_AND_RANKS = (1, 8), (9, 16), (100, 64)


def _shrink(bench: Bench) -> None:
    for m, rank in _ROWS_AND_RANKS:
        a, _, slots = make_adapters(x := bench.randn(m, 1100), [120, 80], 1100, rank=rank)
        bench.compare(ops.lora_shrink, x, a, slots, close=_CLOSE, returns=torch.float32)


def _expand(bench: Bench) -> None:
    """A sharded layer gives fp32, and an embedding the model's dtype."""
    for m, rank in _ROWS_AND_RANKS:
        out = bench.randn(m, 264)[:, 32:232]
        _, b, slots = make_adapters(out, [120, 80], 16, rank=rank)
        for shrunk in torch.randn(m, 2 * rank), bench.randn(m, 2 * rank):
            bench.compare(ops.lora_expand, out, shrunk, b, slots, close=_CLOSE)


def _add(bench: Bench) -> None:
    for m, rank in _ROWS_AND_RANKS:
        adapters = make_adapters(x := bench.randn(m, 1100), [120, 80], 1100, rank=rank)
        bench.compare(ops.add_lora, bench.randn(m, 200), x, adapters, close=_CLOSE)


def _linear(bench: Bench) -> None:
    """A compiled kernel gets a real model's sizes, for which a table has tiles."""
    k, batches = (2048, (1, 7, 20, 64, 100)) if bench.is_compiled else (96, (1, 7, 100))
    weight, parts = (
        bench.randn(2 * k, k, std=k**-0.5),
        ([k, k // 2, k // 2], [k, k], [k, k], [2 * k]),
    )
    for m in batches:
        x = bench.randn(m, k)
        for widths, options in zip(parts, fused_options(bench, m, 2 * k, k), strict=True):
            bench.compare(ops.lora_linear, x, weight, make_adapters(x, widths, k), **options)


def _quantised_or_unrounded(bench: Bench) -> None:
    adapters = make_adapters(x := bench.randn(9, 256), [64], 256)
    weight = sample_weight(bench, int4.FORMAT, 64, 256)
    bench.compare(ops.lora_linear, x, weight, adapters, close=_CLOSE)

    def close(actual: torch.Tensor, expected: torch.Tensor) -> None:
        _CLOSE(actual.to(bench.dtype), expected)  # What B multiplies is rounded all the same.

    arguments = x, bench.randn(64, 256, std=1 / 16), adapters
    bench.compare(ops.lora_linear, *arguments, unrounded=True, close=close, returns=torch.float32)


CHECKS = [
    Check("lora_shrink", _shrink),
    Check("lora_expand", _expand),
    Check("add_lora", _add),
    Check("lora_linear", _linear),
    Check("lora_linear", _quantised_or_unrounded, "a quantised weight, unrounded"),
]
