"""A weight format is one class, and the kernels need to know nothing else about it."""

import ast
import json
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from tests.ops.helpers import randn
from tests.ops.test_quantised import BF16, check_linear
from tests.support import DEVICE, run_python
from vllm_plugin import ops
from vllm_plugin.ops import reference
from vllm_plugin.ops.matmul.formats.base import (
    QuantisedWeight,
    WeightFormat,
    make_semaphores,
    sample_scales,
)
from vllm_plugin.ops.matmul.formats.registry import FORMATS
from vllm_plugin.ops.samples import assert_experts_close, make_experts
from vllm_plugin.ops.shapes import ExpertsShape


@triton.jit
def upcast_int8(
    words, scales_ptr, zeros_ptr, scale_row, chunk, dtype: tl.constexpr,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, PACKED_PTX: tl.constexpr,
):  # fmt: skip
    pairs = tl.join(words.to(tl.int32) << 24 >> 24, words.to(tl.int32) >> 8)
    return tl.reshape(pairs, [words.shape[0], 128]).to(tl.float32).to(dtype)


class Int8(WeightFormat):
    bits = 8
    dequantise = staticmethod(upcast_int8)
    scales_accumulator = True

    def make_sample(self, shape, dtype, device):
        codes = torch.randint(-128, 128, shape, dtype=torch.int8, device=device)
        scales = sample_scales(shape, 0, device) / 64
        stored = codes.view(torch.int16), scales, None, make_semaphores(codes)
        return QuantisedWeight(self, shape[-1], 0, *stored), codes.double() * scales


@pytest.mark.parametrize("m", [3, 1024])
def test_a_new_format_serves_linear_layers(m):
    weight, values = Int8("example").make_sample((140, 160), BF16, DEVICE)
    check_linear(randn(m, 160), weight, values, norm_weight=randn(160), activation="silu")


def test_a_new_format_serves_experts():
    x, w13, w2, *topk = make_experts(ExpertsShape(4, 160, 96, 2, BF16), 5, DEVICE)
    samples = (Int8("example").make_sample(each.shape, BF16, DEVICE) for each in (w13, w2))
    weights, values = zip(*samples, strict=True)
    expected = reference.fused_experts(x, *values, *topk)
    assert_experts_close(ops.quantised_experts(x, *weights, *topk), expected)


def test_each_format_has_its_own_kernel_whose_cache_key_covers_its_source():
    report = json.loads(run_python("-m", "tests.ops.offline_formats").stdout)
    assert report["hooked"] == report["variants"] == len(FORMATS)
    assert len({*report["keys"], *report["keys after an edit"]}) == 2 * len(FORMATS)
    assert report["globals"] == []  # or Triton 3.6's keys depend on what was hashed first
    assert report["edits missed on Hopper"] == []


def test_no_op_names_a_format_outside_the_formats_folder():
    named = [
        f"{path.name}:{node.lineno}"
        for path in Path(ops.__file__).parent.rglob("*.py")
        if path.parent.name != "formats"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and node.value in FORMATS
    ]
    assert named == []
