"""Checks of routing and the experts."""

from functools import partial
from typing import Any

import torch

from vllm_plugin import ops
from vllm_plugin.conformance.bench import Bench
from vllm_plugin.conformance.check import Check
from vllm_plugin.conformance.checks.matmuls import sample_weight
from vllm_plugin.ops.lora.samples import make_expert_adapters
from vllm_plugin.ops.matmul.formats.base import WeightFormat
from vllm_plugin.ops.matmul.formats.registry import FORMATS
from vllm_plugin.ops.samples import (
    EXPERT_VARIANTS,
    assert_experts_close,
    make_expert_variant,
    make_experts,
)
from vllm_plugin.ops.shapes import ExpertsShape


def expert_options(bench: Bench, tokens: int, hidden: int, inner: int) -> dict[str, Any]:
    """Return what both kinds of weight take, for a rank that holds three of four experts."""
    return {
        "w13_bias": bench.randn(4, 2 * inner),
        "w2_bias": bench.randn(4, hidden),
        "activation": "gelu_tanh",
        "expert_map": torch.tensor([2, -1, 0, 1], dtype=torch.int32),
        "add_to": bench.randn(tokens, hidden),
    }


def _route(bench: Bench) -> None:
    route, logits = (
        partial(bench.compare, ops.route_experts, returns=torch.float32),
        bench.randn(9, 96),
    )
    route(logits, 6, renormalize=False)
    biased: dict[str, Any] = {"scoring": "sigmoid", "bias": torch.randn(96), "scale": 2.5}
    route(logits, 6, renormalize=True, groups=8, top_groups=3, **biased)
    route(logits, 6, renormalize=True, logit_scale=0.25, expert_scales=bench.randn(96))
    route(logits[:, :95], 4, renormalize=True, shared_logits=logits[:, 95:])


def _fused(bench: Bench) -> None:
    for tokens in (1, 9, 40, 100, 400) if bench.is_compiled else (1, 40):  # one for each tile
        inputs = make_experts(ExpertsShape(8, 320, 176, 3, bench.dtype), tokens, "cpu")
        bench.compare(ops.fused_experts, *inputs, close=assert_experts_close)


def _variants(bench: Bench) -> None:
    shape = ExpertsShape(4, 160, 80, 2, bench.dtype)
    for tokens in 1, 40:
        calls = [make_expert_variant(model, shape, tokens, "cpu") for model in EXPERT_VARIANTS]
        calls.append((make_experts(shape, tokens, "cpu"), expert_options(bench, tokens, 160, 80)))
        for inputs, options in calls:
            bench.compare(ops.fused_experts, *inputs, **options, close=assert_experts_close)


def _adapters(bench: Bench) -> None:
    for tokens, widths in (1, [80, 80]), (9, [160]), (150, [80, 80]):
        inputs = make_experts(ExpertsShape(4, 160, 80, 2, bench.dtype), tokens, "cpu")
        adapters = make_expert_adapters(inputs[0], inputs[2], widths)
        bench.compare(ops.fused_experts, *inputs, adapters=adapters, close=assert_experts_close)


def _quantised(weight_format: WeightFormat, bench: Bench) -> None:
    w13, w2 = (sample_weight(bench, weight_format, 4, *shape) for shape in ((192, 160), (160, 96)))
    for tokens in 1, 100 if bench.is_compiled else 9:
        x, _, _, *topk = make_experts(ExpertsShape(4, 160, 96, 2, bench.dtype), tokens, "cpu")
        compare = partial(bench.compare, ops.quantised_experts, x, w13, w2, *topk)
        compare(close=assert_experts_close)
        compare(close=assert_experts_close, **expert_options(bench, tokens, 160, 96))


CHECKS = [
    Check("route_experts", _route),
    Check("fused_experts", _fused),
    Check("fused_experts", _variants, "biases, other activations, a map of experts"),
    Check("fused_experts", _adapters, "adapters"),
    *(
        Check("quantised_experts", partial(_quantised, each), str(each), dtypes=each.dtypes)
        for each in FORMATS
    ),
]
