"""Checks of the dense matmuls."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from vllm_plugin import ops
from vllm_plugin.conformance.bench import Bench
from vllm_plugin.conformance.check import Check
from vllm_plugin.ops.matmul.formats.base import QuantisedWeight, WeightFormat
from vllm_plugin.ops.matmul.formats.registry import FORMATS
from vllm_plugin.ops.matmul.samples import make_weight
from vllm_plugin.ops.samples import assert_matmul_close


def fused_options(bench: Bench, m: int, n: int, k: int) -> Iterator[dict[str, Any]]:
    """Yield the norms and epilogues of a layer's matmuls, with their tolerance as `close`."""
    plain, gated = (partial(assert_matmul_close, gated=gated) for gated in (False, True))
    norm = {"norm_weight": bench.randn(k), "eps": 0.25}
    yield {**norm, "bias": bench.randn(n), "close": plain}
    yield {**norm, "activation": "silu", "close": gated}
    yield {**norm, "norm_offset": 1.0, "activation": "gelu_tanh", "close": gated}
    yield {"add_to": bench.randn(m, n), "close": plain}


def sample_weight(bench: Bench, weight_format: WeightFormat, *shape: int) -> QuantisedWeight:
    """Make a format's first sample, for inputs that stay unquantised."""
    weight, _ = make_weight(next(iter(weight_format.samples)), shape, bench.dtype, "cpu")
    return replace(weight, fp8_inputs=False)


def _linear(bench: Bench) -> None:
    """A compiled kernel gets a real model's sizes, for which a table has tiles."""
    k = 2048 if bench.is_compiled else 96
    weight = bench.randn(2 * k, k, std=k**-0.5)
    for m in 1, 7, 16, 20, 64, 100:
        x = bench.randn(m, k + 16 * (m % 2))[:, :k]  # An odd number of rows lie further apart.
        for options in fused_options(bench, m, 2 * k, k):
            bench.compare(ops.linear, x, weight, settled_weight=m < 20, **options)


def _gated_linear(bench: Bench) -> None:
    """Gemma 4 E4B's sizes. x is one layer's part of the embeddings."""
    weight, close = bench.randn(2560, 256, std=1 / 16), partial(assert_matmul_close, gated=True)
    for m in 1, 7, 100:
        gate, x = bench.randn(m, 256, std=2), bench.randn(m, 3, 256)[:, 1]
        bench.compare(ops.gated_linear, gate, x, weight, "gelu_tanh", close=close)


def _unrounded(bench: Bench) -> None:
    weight, close = bench.randn(64, 256, std=1 / 16), partial(assert_matmul_close, gated=False)

    def close_when_rounded(out: torch.Tensor, expected: torch.Tensor) -> None:
        close(out.to(weight.dtype), expected)

    for m in 1, 20, 100:
        x = bench.randn(m, 256)
        options: dict[str, Any] = {"unrounded": True, "returns": torch.float32}
        bench.compare(ops.linear, x, weight, close=close, **options)
        options["norm_weight"] = bench.randn(256)  # The normalised x is rounded.
        bench.compare(ops.linear, x, weight, close=close_when_rounded, **options)


def _quantised_linear(weight_format: WeightFormat, bench: Bench) -> None:
    """A compiled kernel gets a K that it splits, and an M for each tile."""
    k, batches = (2048, (1, 9, 20, 40, 200, 1100)) if bench.is_compiled else (160, (9,))
    weight = sample_weight(bench, weight_format, 256, k)
    for m in batches:
        for options in fused_options(bench, m, 256, k):
            bench.compare(ops.quantised_linear, bench.randn(m, k), weight, **options)


def _quantised_inputs(bench: Bench) -> None:
    """Quantising these inputs does not change them, so an op may do that or not."""
    k, close = 2048 if bench.is_compiled else 160, partial(assert_matmul_close, gated=False)
    x = (torch.randint(-1, 2, (100, k)) * 1.75).to(bench.dtype)
    fp8, _ = make_weight("FP8 in blocks", (256, k), bench.dtype, "cpu")
    int8, _ = make_weight("INT8 by channel", (256, k), bench.dtype, "cpu")
    for weight in fp8, replace(int8, int8_inputs=True):
        bench.compare(ops.quantised_linear, x, weight, close=close)


CHECKS = [
    Check("linear", _linear),
    Check("linear", _unrounded, "unrounded"),
    Check("gated_linear", _gated_linear),
    *(
        Check("quantised_linear", partial(_quantised_linear, each), str(each), dtypes=each.dtypes)
        for each in FORMATS
    ),
    Check("quantised_linear", _quantised_inputs, "FP8 and INT8 inputs"),
]
