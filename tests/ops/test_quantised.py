"""Quantised matmuls equal float64 matmuls of the values that their codes stand for."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.ops.helpers import ints, randn
from tests.support import DEVICE
from vllm_plugin import ops
from vllm_plugin.ops import reference, runtime
from vllm_plugin.ops.matmul.activation_quant import empty_quantised, quantise_activations
from vllm_plugin.ops.matmul.formats import bits, fp8
from vllm_plugin.ops.matmul.input_norm import InputNorm
from vllm_plugin.ops.matmul.quantised.dequantise import dequantise_weight
from vllm_plugin.ops.matmul.samples import SAMPLES, make_weight
from vllm_plugin.ops.policies import WrappedTiles
from vllm_plugin.ops.quantised import weights
from vllm_plugin.ops.samples import (
    assert_experts_close,
    assert_matmul_close,
    assert_rounded,
    make_experts,
)
from vllm_plugin.ops.shapes import FP8, ExpertsShape
from vllm_plugin.ops.tiles import QuantisedTile, TilePolicy

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
CASES = [(name, dtype) for name in SAMPLES for dtype in SAMPLES[name].dtypes]
OWN = runtime.make_runtime(torch.device(DEVICE))
PORTABLE = replace(OWN, limits=replace(OWN.limits, tma=False))
needs_fp8 = pytest.mark.skipif(DEVICE == "cuda" and not OWN.limits.fp8, reason="the chip has none")


def chip(**changes):
    """The portable kernel. On the interpreter too, `arch` picks a GPU's tiles."""
    if DEVICE == "cuda":
        changes |= {"arch": OWN.limits.arch, "tma": False}
    return runtime.using(replace(OWN, limits=replace(OWN.limits, **changes)))


def values_of(quantised_x):
    codes = quantised_x.codes[: len(quantised_x)].double()
    k = codes.shape[1]
    return codes * quantised_x.scales.repeat_interleave(quantised_x.group or k, 1)[:, :k]


def check_linear(x, weight, values, **options):
    expected = reference.linear(x, values, **options)
    out = ops.quantised_linear(x, weight, **options)
    assert_matmul_close(out, expected, gated="activation" in options)
    return out


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_a_matmul_with_its_norm_and_epilogue(name, dtype):
    weight, values = make_weight(name, (2 * 77, 288), dtype, DEVICE)
    norm = {"norm_weight": randn(288, dtype=dtype), "norm_offset": 1.0, "eps": 0.1}
    with chip(fp8=False):
        for rows in 3, 70:
            x = randn(rows, 400, dtype=dtype)[:, 16:304]
            check_linear(x, weight, values, **norm, activation="silu", bias=randn(154, dtype=dtype))
            check_linear(x, weight, values, add_to=randn(rows, 200, dtype=dtype)[:, :154])


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_every_fp8_number_is_exact(dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(16, 16)
    codes = torch.where(codes & 127 == 127, 0, codes).view(FP8)  # not NaN
    weight = weights.fp8_weight(codes, torch.ones(16, 1, device=DEVICE))
    out = ops.quantised_linear(torch.eye(16, dtype=dtype, device=DEVICE), weight)
    assert torch.equal(out.T, codes.to(dtype))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_every_int8_number_is_exact(dtype):
    codes = torch.arange(-128, 128, dtype=torch.int8, device=DEVICE).view(16, 16)
    ones, x = torch.ones(16, 1, device=DEVICE), torch.eye(16, dtype=dtype, device=DEVICE)
    assert torch.equal(ops.quantised_linear(x, weights.int8_weight(codes, ones)).T, codes.to(dtype))
    zeros = codes[:, :1].flip(0)  # The differences reach 255.
    out = ops.quantised_linear(x, weights.int8_weight(codes, ones, zeros))
    assert torch.equal(out.T.int(), codes.int() - zeros)


def every_nvfp4_number():
    """A weight with each code under each scale but NaN, in each group of a chunk; its values."""
    row, k = torch.arange(256, device=DEVICE)[:, None], torch.arange(128, device=DEVICE)
    scales = (row + 37 * k[:8]).byte()
    scales, codes = torch.where(scales & 127 == 127, 0, scales).view(FP8), (row + k + k // 16) % 16
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=DEVICE)
    values = torch.cat([sizes, -sizes])[codes] * scales.float().repeat_interleave(16, 1) / 2
    halves = torch.full((256, 1), 0.5, device=DEVICE)
    return weights.nvfp4_weight(codes.byte(), scales, halves), values


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_every_nvfp4_code_is_exact_with_every_scale(dtype):
    weight, values = every_nvfp4_number()
    with chip():
        out = ops.quantised_linear(torch.eye(128, dtype=dtype, device=DEVICE), weight)
    assert torch.equal(out.T.float(), values)
    assert torch.equal(weight.format.values(weight).float(), values)


@pytest.mark.parametrize(
    "name", ["FP8 in blocks", "INT4 in groups of 32 with zero points", "NVFP4"]
)
def test_split_k_gives_the_same_bits_each_time(name):
    weight, values = make_weight(name, (80, 13 * 128 + 32), BF16, DEVICE)
    x, norm_weight, residual = randn(5, weight.k), randn(weight.k), randn(5, 80)
    with chip(arch="sm_90", multiprocessors=132):
        first, second = (
            check_linear(x, weight, values, norm_weight=norm_weight, add_to=residual.clone())
            for _ in range(2)
        )
    assert torch.equal(first, second)
    assert not weight.semaphores.any()


def test_the_tile_comes_from_the_policy_through_its_wrappers():
    asked = []

    class Narrow(TilePolicy):
        def quantised(self, shape, block_m, limits, *, quantise_output):
            asked.append((shape.format, shape.n, shape.k, block_m))
            return QuantisedTile(block_m, 32, warps=4, stages=1, fp8_inputs=False)

    weight, values = make_weight("MXFP4", (80, 64), BF16, DEVICE)
    with runtime.using(replace(PORTABLE, tiles=WrappedTiles(Narrow()))):
        check_linear(randn(9, 64), weight, values)
    assert asked == [("mxfp4", 80, 64, 16)]


def test_a_dequantised_weight_goes_to_a_targets_own_linear():
    weight, _ = make_weight("MXFP4", (16, 32), BF16, DEVICE)
    with runtime.using(replace(PORTABLE, kernels={"linear": lambda x, values, *_, **__: values})):
        assert ops.quantised_linear(randn(1024, 32), weight).shape == (16, 32)


def test_more_than_one_group_of_rows():
    weight, values = make_weight("INT4 in groups of 64", (136, 64), BF16, DEVICE)
    with chip(arch="sm_80"):
        check_linear(randn(8 * 64 + 5, 64), weight, values)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_long_prompt_dequantises_the_weight_once(name):
    weight, values = make_weight(name, (140, 160), BF16, DEVICE)
    assert_rounded(dequantise_weight(OWN, weight, randn(1)), values)
    with chip(fp8=False):
        options = {"norm_weight": randn(160), "activation": "gelu", "add_to": randn(1024, 70)}
        check_linear(randn(1024, 160), weight, values, **options)


def test_scales_of_blocks_are_stored_once_unless_a_part_starts_inside_one():
    codes, scales = fp8.quantise_to_fp8(randn(192, 256), 128, 128)
    assert weights.fp8_weight(codes, scales).scales.shape == (2, 2)
    codes, scales = torch.cat([codes, codes]), torch.cat([scales, scales])
    values = codes.double() * scales.repeat_interleave(128, 1)
    check_linear(randn(2, 256), weights.fp8_weight(codes, scales), values)


@needs_fp8
@pytest.mark.parametrize(
    ("name", "n", "activation"),
    [
        ("FP8 by channel", 144, "silu"),
        ("FP8 in blocks", 144, "silu"),
        ("FP8 in blocks", 512, "silu"),
        ("FP8 in blocks", 144, None),
    ],
)
def test_many_rows_are_quantised_to_fp8_after_their_norm(name, n, activation):
    weight, values = make_weight(name, (n, 400), BF16, DEVICE)
    x, norm_weight = randn(40, 400) * randn(40, 1).exp(), randn(400)
    x[7] = 0
    out = quantise_activations(x, weight.group, InputNorm(norm_weight, 1e-6))
    codes, scales = out.codes[:40], out.scales
    exact = reference.rms_norm(x, norm_weight, 1e-6)
    expected_codes, expected_scales = fp8.quantise_to_fp8(exact, 1, weight.group)
    torch.testing.assert_close(scales, expected_scales, rtol=1e-5, atol=0)
    assert (codes.float() != expected_codes.float()).float().mean() < 1e-3  # ties
    quantised_x = values_of(out)
    with chip(fp8=True, arch="sm_90"):
        out = ops.quantised_linear(x, weight, norm_weight=norm_weight, activation=activation)
        check_linear(x, replace(weight, fp8_inputs=False), values, norm_weight=norm_weight)
    expected = reference.linear(quantised_x, values, activation=activation)
    assert_matmul_close(out, expected, gated=activation is not None)


def rounded_to_int8(x):
    scales = x.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
    return (x / scales).round(), scales


@pytest.mark.parametrize(
    ("dtype", "rows"), [(BF16, 40), (FP16, 130), pytest.param(BF16, 1024, marks=pytest.mark.slow)]
)
def test_many_rows_are_quantised_to_int8_after_their_norm(dtype, rows):
    weight, values = make_weight("INT8 by channel", (144, 1168), dtype, DEVICE)  # with split-K
    weight, norm = replace(weight, int8_inputs=True), InputNorm(randn(1168, dtype=dtype), 1e-6)
    x = randn(rows, 1168, dtype=dtype) * randn(rows, 1, dtype=dtype).exp()
    x[7] = 0
    rounded = quantise_activations(x, 0, norm, out=empty_quantised(x, *x.shape, 0, torch.int8))
    codes, scales = rounded_to_int8(reference.rms_norm(x, norm.weight, norm.eps))
    torch.testing.assert_close(rounded.scales.double(), scales, rtol=1e-5, atol=0)
    assert (rounded.codes[:rows] != codes).float().mean() < 1e-3  # ties
    options = {"bias": randn(144, dtype=dtype), "add_to": randn(rows, 144, dtype=dtype)}
    expected = reference.linear(values_of(rounded), values, **options)
    with chip(arch="sm_90", multiprocessors=132):
        out = ops.quantised_linear(x, weight, norm_weight=norm.weight, **options)
        check_linear(x[:32], weight, values)
        check_linear(x[:40].float(), weight, values)
    assert_matmul_close(out, expected, gated=False)


def experts_of(name, tokens, dtype=BF16):
    x, _, _, *topk = make_experts(ExpertsShape(4, 160, 96, 2, dtype), tokens, DEVICE)
    w13, w2 = (make_weight(name, (4, *shape), dtype, DEVICE) for shape in ((192, 160), (160, 96)))
    return [(x, up, down, *topk) for up, down in zip(w13, w2, strict=True)]


@pytest.mark.parametrize("tokens", [1, 21])
@pytest.mark.parametrize("name", SAMPLES)
def test_experts(name, tokens):
    quantised, exact = experts_of(name, tokens)
    with chip(fp8=False):
        assert_experts_close(ops.quantised_experts(*quantised), reference.fused_experts(*exact))


@pytest.mark.parametrize("tokens", [1, 21])
def test_experts_with_biases_a_clamp_and_some_on_another_rank(tokens):
    quantised, exact = experts_of("MXFP4", tokens, FP32)
    options = {
        "w13_bias": 6 * randn(4, 192, dtype=FP32),
        "w2_bias": randn(4, 160, dtype=FP32),
        "activation": "swigluoai",
        "expert_map": ints([2, -1, 0, 3]),
        "add_to": randn(tokens, 160, dtype=FP32),
    }
    expected = reference.fused_experts(*exact, **options)
    assert_experts_close(ops.quantised_experts(*quantised, **options), expected)


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(n, marks=needs_fp8) for n in ("FP8 by channel", "FP8 in blocks")),
        "INT8 by channel",
    ],
)
def test_experts_quantise_many_tokens_as_linear_layers_do(name):
    (x, w13, w2, topk_weights, _), _ = experts_of(name, 40)
    w13, w2 = (replace(w, int8_inputs="INT8" in name) for w in (w13, w2))
    ids, expected = ints([[3, 1], [1, 3]]).repeat(20, 1), 0
    with chip(fp8=True):
        out = ops.quantised_experts(x, w13, w2, topk_weights, ids)
        for expert in 1, 3:
            up, down = (
                replace(w, codes=w.codes[expert], scales=w.scales[expert]) for w in (w13, w2)
            )
            result = ops.quantised_linear(ops.quantised_linear(x, up, activation="silu"), down)
            expected += result.double() * topk_weights[ids == expert][:, None]
    assert_experts_close(out, expected)


def run_ptx(text, registers):
    """Run dequantisation's instructions, but for its moves, as the PTX manual defines them."""

    def prmt(a, b, selector):
        out = 0
        for place in range(4):
            pick = selector >> 4 * place & 15
            byte = (b << 32 | a) >> 8 * (pick & 7) & 255
            out = out | ((byte >> 7) * 255 if pick & 8 else byte) << 8 * place
        return out

    def lop3(a, b, c, table):
        rows = [row for row in range(8) if table >> row & 1]
        return sum((a if r & 4 else ~a) & (b if r & 2 else ~b) & (c if r & 1 else ~c) for r in rows)

    known = {"shl": np.left_shift, "shr": np.right_shift, "and": np.bitwise_and}
    known |= {"mul": np.multiply, "prmt": prmt, "lop3": lop3}
    known["shf.r.wrap"] = lambda low, high, by: low >> by % 32 | high << 32 - by % 32
    for name, out, operands in re.findall(r"([\w.]+)\.(?:b|lo\.u)32 (\$\d|t), ([^;{]+);", text):
        values = [registers[o] if o in registers else int(o, 0) for o in operands.split(", ")]
        registers[out] = known[name](*values) & 0xFFFFFFFF
    return registers


def test_the_ptx_does_to_each_half_of_a_register_what_the_portable_form_does():
    words = np.random.default_rng(0).integers(1 << 32, size=4096).astype(np.uint32)
    halves, signed = words.view(np.int16).astype(int), words.view(np.int8).astype(int)
    for plane in range(4):
        for shift, mask, ones in (0, 0xF, 0x4300), (6, 0x1C0, 0), (12, 0x8000, 0):
            shift -= 4 * plane
            out = run_ptx(bits.field_ptx(shift, mask, ones), {"$1": words.astype(int)})["$0"]
            expected = halves << 16 + shift >> 16 & mask | ones
            assert np.array_equal(out.astype(np.uint32).view(np.uint16), expected)
    for shift, mask in itertools.product((0, -8), (0x7F, 0x80)):
        out = run_ptx(bits.field_ptx(shift, mask, 0x6400), {"$1": words.astype(int)})["$0"]
        assert np.array_equal(
            out.astype(np.uint32).view(np.uint16), halves >> -shift & mask | 0x6400
        )
    for shift, mask in (4, 0x87F0), (7, 0xBF80):
        out = run_ptx(fp8.bytes_ptx(shift, mask), {"t": (halves & 0xFFFF) * 0x10001})["t"]
        assert np.array_equal(out.astype(np.uint32).view(np.uint16), signed << shift & mask)


def test_bad_arguments_are_named():
    weight, _ = make_weight("MXFP4", (16, 64), BF16, DEVICE)
    codes = torch.zeros(16, 96, dtype=torch.uint8, device=DEVICE)
    for call, message in [
        (lambda: ops.quantised_linear(randn(1, 32), weight), "weight must have a K of 32"),
        (lambda: ops.quantised_linear(randn(1, 64, dtype=FP16), weight), "MXFP4.*float16"),
        (lambda: ops.quantised_linear(randn(1, 64), weight, randn(8)), "bias must have shape"),
        (lambda: weights.int4_weight(codes, randn(16, 2), None, 48), "group must be one of"),
        (lambda: weights.int4_weight(codes, randn(16, 2), None, 32), "scales must have shape"),
        (lambda: weights.int8_weight(codes, randn(16, 1)), "codes must .*int8"),
        (
            lambda: weights.int8_weight(codes.char(), randn(16, 3), None, 32, int8_inputs=True),
            "int8_inputs needs one scale for each row",
        ),
        (lambda: weights.nvfp4_weight(codes, randn(16, 6), randn(16, 1)), "scales must .*e4m3"),
        (lambda: weights.mxfp8_weight(codes.view(FP8), codes), "exponents must have shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert ops.quantised_linear(randn(0, 64), weight).shape == (0, 16)
