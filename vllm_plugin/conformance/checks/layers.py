"""Checks of the norms and activations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from vllm_plugin import ops
from vllm_plugin.conformance.bench import Bench
from vllm_plugin.conformance.check import Check

_PROMPT = 2100, 64  # More rows than one wave of programs takes


def _rms_norm(bench: Bench) -> None:
    bench.compare(ops.rms_norm, bench.randn(7, 4096), bench.randn(4096), 1e-2)
    heads = bench.randn(5, 9, 80, std=200)[:, 2:6]
    bench.compare(ops.rms_norm, heads, bench.randn(80), 1e-6, weight_offset=1.0)
    bench.compare(ops.rms_norm, heads, None, 1e-6)
    bench.compare(ops.rms_norm, bench.randn(*_PROMPT), bench.randn(64), 1e-6)


def _add_rms_norm(bench: Bench) -> None:
    x, residual, weight = bench.randn(7, 576), bench.randn(7, 576), bench.randn(576)
    bench.compare(ops.add_rms_norm, x, residual, weight, 1e-6)
    bench.compare(ops.add_rms_norm, x, residual, weight, 0.25, weight_offset=1.0)
    bench.compare(ops.add_rms_norm, bench.randn(*_PROMPT), bench.randn(*_PROMPT), weight[:64], 1e-6)


def _rms_norm_into(bench: Bench) -> None:
    stream, x, weight = bench.randn(7, 576), bench.randn(7, 576), bench.randn(576)
    bench.compare(ops.rms_norm_into, stream, x, weight, 0.25, weight_offset=1.0)
    bench.compare(ops.rms_norm_into, stream, x, weight, 1e-6, scale=x.new_tensor([0.75]))
    stream, x = bench.randn(*_PROMPT), bench.randn(*_PROMPT)
    bench.compare(ops.rms_norm_into, stream, x, weight[:64], 1e-6)


def _layer_norm(bench: Bench) -> None:
    x = bench.randn(7, 576) + 2
    bench.compare(ops.layer_norm, x, bench.randn(576), bench.randn(576), 1e-2)
    bench.compare(ops.layer_norm, bench.randn(*_PROMPT) + 2, None, None, 1e-5)


def _activation(op: Callable[..., torch.Tensor], bench: Bench, **options: Any) -> None:
    view = bench.randn(2, 3, 300)[..., 20:148]
    for x in bench.randn(7, 3000, std=2), view, bench.randn(*_PROMPT):
        bench.compare(op, x, **options)


def _gate_and_mul(bench: Bench) -> None:
    heads, rows = bench.randn(5, 6, 80, std=3), bench.randn(7, 4000, std=3)
    bench.compare(ops.gate_and_mul, heads[:, 1::2], bench.randn(5, 3, 80), "sigmoid")
    bench.compare(ops.gate_and_mul, bench.randn(*_PROMPT), bench.randn(*_PROMPT), "sigmoid")
    for activation in "silu", "gelu", "gelu_tanh":
        bench.compare(ops.gate_and_mul, bench.randn(7, 1100), rows[:, 16:1116], activation)


CHECKS = [
    Check("rms_norm", _rms_norm),
    Check("add_rms_norm", _add_rms_norm),
    Check("rms_norm_into", _rms_norm_into),
    Check("layer_norm", _layer_norm),
    Check("gelu", partial(_activation, ops.gelu)),
    Check("gelu", partial(_activation, ops.gelu, approximate="tanh"), "tanh"),
    Check("silu_and_mul", partial(_activation, ops.silu_and_mul)),
    Check("gelu_and_mul", partial(_activation, ops.gelu_and_mul)),
    Check("gelu_and_mul", partial(_activation, ops.gelu_and_mul, approximate="tanh"), "tanh"),
    Check("gate_and_mul", _gate_and_mul),
]
