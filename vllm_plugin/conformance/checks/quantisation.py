"""Checks of the ops that quantise activations, or take them quantised."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from vllm_plugin import ops
from vllm_plugin.conformance.bench import Bench
from vllm_plugin.conformance.check import Check
from vllm_plugin.conformance.checks.attention import SHORT_REQUESTS, make_batch
from vllm_plugin.conformance.checks.experts import expert_options
from vllm_plugin.conformance.copies import moved
from vllm_plugin.ops.attention.samples import PagedBatch
from vllm_plugin.ops.matmul.activation_quant import empty_quantised
from vllm_plugin.ops.matmul.input_norm import InputNorm
from vllm_plugin.ops.matmul.reference import quantise, values_of
from vllm_plugin.ops.matmul.samples import make_weight
from vllm_plugin.ops.samples import assert_experts_close, assert_matmul_close, make_experts
from vllm_plugin.ops.shapes import FP8, ExpertsShape

_M = 200  # so many rows that the engine would hand them on quantised


def _assert_fp8_close(actual: torch.Tensor, expected: torch.Tensor) -> None:
    """Allow each row the most that rounding to FP8 can change a number by."""
    errors = (actual.double() - expected).norm(dim=1) / expected.norm(dim=1)
    if not (errors <= 2**-4).all():
        raise AssertionError(f"a row is off by {errors.max():.1e} of its norm")


def _values(result: torch.Tensor | ops.QuantisedActivations) -> torch.Tensor:
    """Return the numbers of a result, quantised or not, on the CPU in fp32."""
    if isinstance(result, torch.Tensor):
        return result.cpu().float()
    on_cpu = replace(result, codes=moved(result.codes, "cpu"), scales=result.scales.cpu())
    return values_of(on_cpu).float()


def _quantised(x: torch.Tensor, group: int) -> ops.QuantisedActivations:
    out = empty_quantised(x, len(x), x.shape[1], group)
    out.codes.view(torch.uint8).zero_()
    out.codes[: len(x)], out.scales[:] = quantise(x.float(), group)
    return out


def _quantise(bench: Bench, dtype: torch.dtype) -> None:
    def run(x: torch.Tensor, group: int, options: dict[str, Any]) -> tuple[torch.Tensor, ...]:
        if dtype == FP8:
            out = ops.quantise_activations(x, group, **options)
        else:
            out = empty_quantised(x, len(x), x.shape[1], group, dtype)
            out.scales.zero_()
            ops.quantise_activations(x, group, **options, out=out)
        return out.codes[: len(x)], out.scales

    x, norm = bench.randn(9, 400)[:, 16:] + 1, InputNorm(bench.randn(384), 0.25, 1.0)
    variants: list[dict[str, Any]] = [
        {"norm": norm, "unquantised": torch.full_like(x, torch.nan)},
        {"norm": norm, "norm_bias": bench.randn(384)},
        {"activation": "gelu_tanh"},
    ]
    for group in (0, 128) if dtype == FP8 else (0,):
        for options in variants:
            bench.compare(run, x, group, options, returns=torch.float32)


def _latent_values(bench: Bench) -> None:
    def run(latents: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        out = empty_quantised(latents, len(latents), 3 * 128)
        out.scales.zero_()
        ops.quantise_latent_values(latents, weight, out.by_head(3), out.scales)
        return _values(out)

    latents, weight = bench.randn(70, 3, 512), bench.randn(512, 3, 128).transpose(0, 1)
    bench.compare(run, latents, weight, close=_assert_fp8_close, returns=torch.float32)


def _attention_output(bench: Bench) -> None:
    """Heads of 128 have a scale each, and heads of 64 one for two."""

    def run(batch: PagedBatch) -> torch.Tensor:
        tokens, heads, size = batch.q.shape
        out = empty_quantised(batch.q, tokens, heads * size)
        options = {"scale": batch.scale, "out": out.by_head(heads), **batch.bounds}
        ops.paged_attention(*batch.tensors, **options, out_scales=out.scales.zero_())
        return _values(out)

    for size in 128, 64:
        batch = make_batch(bench, SHORT_REQUESTS, head_size=size)
        bench.compare(run, batch, close=_assert_fp8_close, returns=torch.float32)


def _linear_from_fp8(bench: Bench) -> None:
    plain, gated = (partial(assert_matmul_close, gated=gated) for gated in (False, True))
    for name, group in ("FP8 in blocks", 128), ("FP8 by channel", 0), ("FP8 by channel", 128):
        weight, _ = make_weight(name, (256, 256), bench.dtype, "cpu")
        compare = partial(bench.compare, ops.fp8_linear, _quantised(bench.randn(_M, 256), group))
        compare(weight, bench.randn(256), activation="silu", close=gated)
        compare(weight, add_to=bench.randn(_M, 256), close=plain)


def _linear_to_fp8(bench: Bench) -> None:
    """After the norm, every number of x has one size, so quantising that changes nothing."""

    def run(*args: Any, **options: Any) -> torch.Tensor:
        return _values(ops.fp8_linear(*args, activation="silu", may_quantise=True, **options))

    weight, _ = make_weight("FP8 in blocks", (512, 256), bench.dtype, "cpu")
    x, signs = bench.randn(_M, 256).sign(), bench.randn(256).sign()
    norm: dict[str, Any] = {"norm_weight": 2 * signs - 1, "norm_offset": 1.0, "eps": 3.0}
    bench.compare(run, x, weight, **norm, close=_assert_fp8_close, returns=torch.float32)


def _experts_from_fp8(bench: Bench) -> None:
    """The second matmul's input stays as it is, and then may be quantised."""
    x, _, _, *topk = make_experts(ExpertsShape(4, 256, 128, 2, bench.dtype), _M, "cpu")
    shapes = (4, 256, 256), (4, 256, 128)
    w13, w2 = (make_weight("FP8 in blocks", shape, bench.dtype, "cpu")[0] for shape in shapes)
    compare = partial(bench.compare, ops.fp8_experts, _quantised(x, 128), w13)
    options = expert_options(bench, _M, 256, 128)
    compare(replace(w2, fp8_inputs=False), *topk, **options, close=assert_experts_close)
    compare(w2, *topk, close=_assert_fp8_close)


_of_fp8 = partial(Check, needs_fp8=True)
# An fp32 model's activations are never quantised for a matmul.
_of_16_bits = partial(_of_fp8, dtypes=(torch.bfloat16, torch.float16))
CHECKS = [
    _of_fp8("quantise_activations", partial(_quantise, dtype=FP8), "FP8"),
    Check("quantise_activations", partial(_quantise, dtype=torch.int8), "INT8"),
    _of_16_bits("quantise_latent_values", _latent_values),
    _of_16_bits("paged_attention", _attention_output, "FP8 output", portable_only=True),
    _of_16_bits("fp8_linear", _linear_from_fp8, "FP8 input"),
    _of_16_bits("fp8_linear", _linear_to_fp8, "FP8 output"),
    _of_16_bits("fp8_experts", _experts_from_fp8),
]
