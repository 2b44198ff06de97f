"""Kernels quantise their outputs to FP8 for the matmul that follows."""

from dataclasses import replace

import pytest
import torch

from tests.ops.helpers import batch_of, randn
from tests.ops.test_quantised import BF16, FP16, OWN, chip, needs_fp8, values_of
from tests.support import DEVICE
from vllm_plugin import ops
from vllm_plugin.ops import reference, runtime
from vllm_plugin.ops.attention.samples import share_blocks
from vllm_plugin.ops.matmul import fused_quant
from vllm_plugin.ops.matmul.activation_quant import empty_quantised, quantise_activations
from vllm_plugin.ops.matmul.dispatch import matmul
from vllm_plugin.ops.matmul.epilogue import Epilogue
from vllm_plugin.ops.matmul.formats.fp8 import quantise_to_fp8
from vllm_plugin.ops.matmul.hopper import tiles
from vllm_plugin.ops.matmul.input_norm import InputNorm
from vllm_plugin.ops.matmul.mla_values import quantise_latent_values
from vllm_plugin.ops.matmul.quantised import launch as portable
from vllm_plugin.ops.matmul.samples import make_weight
from vllm_plugin.ops.moe.quantised import experts_take_quantised, launch_quantised_experts
from vllm_plugin.ops.samples import assert_matmul_close, assert_rounded
from vllm_plugin.ops.shapes import FP8

CHANNELS, BLOCKS = "FP8 by channel", "FP8 in blocks"
pytestmark = needs_fp8


@pytest.fixture
def gluon_alone(monkeypatch):
    if OWN.limits.arch != "sm_90":
        pytest.skip("needs Hopper")
    monkeypatch.delattr(portable, "launch_matmul")


def assert_rounded_to_fp8(codes, scales, expected, slack):
    """Each block's largest code is 448, and each number is the nearest to `expected`, but for the
    `slack` that the same kernel has without quantising, as a share of the block's largest."""
    codes, expected = (x.double().unflatten(1, (scales.shape[1], -1)) for x in (codes, expected))
    largest, scales = expected.abs().amax(2, keepdim=True), scales[:, :, None].double()
    assert torch.equal(codes.abs().amax(2, keepdim=True), 448.0 * (largest > 0).double())
    # A GPU's log2 is not exact at powers of two.
    half_step = 2.0 ** (codes.abs().clamp(min=2**-6).frexp().exponent.double() - 5)
    assert ((codes * scales - expected).abs() <= half_step * scales + slack * largest).all()


def check_gate(name, rows, n, k, dtype=BF16):
    weight, values = make_weight(name, (2 * n, k), dtype, DEVICE)
    x, norm = randn(rows, k, dtype=dtype), InputNorm(randn(k, dtype=dtype), 0.1, 1.0)
    bias = randn(2 * n, dtype=dtype)
    out = matmul(x, weight, Epilogue(bias, "silu", quantise=True), norm)
    x = values_of(quantise_activations(x, weight.group, norm))
    expected = reference.linear(x, values, bias, activation="silu")
    assert_rounded_to_fp8(out.codes[:rows], out.scales, expected, slack=2**-7)


def check_projection(name, rows, n, k, group=128):
    weight, values = make_weight(name, (n, k), BF16, DEVICE)
    sizes = (randn(rows, k // group) * 2).exp().repeat_interleave(group, 1)
    x = empty_quantised(sizes, rows, k, group)
    x.codes[:rows], x.scales[:] = quantise_to_fp8(randn(rows, k) * sizes, 1, group)
    bias, residual = randn(n), randn(rows, n)
    expected = reference.linear(values_of(x), values, bias, add_to=residual)
    assert_matmul_close(matmul(x, weight, Epilogue(bias, residual=residual)), expected, gated=False)
    assert not weight.semaphores.any()


@pytest.mark.parametrize("name", [CHANNELS, BLOCKS])
@pytest.mark.parametrize("arch", ["sm_89", "interpreter"])
def test_the_portable_gate_quantises(name, arch):
    with chip(fp8=True, arch=arch, multiprocessors=24):
        check_gate(name, 70, 384, 9 * 128 + 32)


@pytest.mark.parametrize("name", [CHANNELS, BLOCKS])
@pytest.mark.parametrize("rows", [9, 150])
@pytest.mark.parametrize(("k", "group"), [(9 * 128, 128), (5 * 256, 256), (256, 256)])
def test_the_portable_matmul_takes_quantised_activations(name, rows, k, group):
    with chip(fp8=True, arch="sm_90", multiprocessors=24):
        check_projection(name, rows, 144, k, group)


@pytest.mark.usefixtures("gluon_alone")
@pytest.mark.parametrize(("name", "dtype"), [(CHANNELS, BF16), (BLOCKS, BF16), (CHANNELS, FP16)])
@pytest.mark.parametrize("tile", tiles.WIDE, ids=str)
def test_each_gluon_tile_that_quantises(monkeypatch, tile, name, dtype):
    monkeypatch.setattr(tiles, "fused_quant_tile", lambda *_: tile)
    for rows in 9, 70, 2900:
        check_gate(name, rows, 11 * 128, 13 * 128 + 32, dtype)


@pytest.mark.usefixtures("gluon_alone")
@pytest.mark.parametrize("tile", [*tiles.BLOCKS_TO_64, *tiles.BLOCKS_BEYOND], ids=str)
def test_each_gluon_tile_takes_quantised_activations(monkeypatch, tile):
    monkeypatch.setattr(tiles, "_fastest", lambda *_: tile)
    for rows in 9, 70, 2900:
        check_projection(CHANNELS, rows, 2000, 25 * 128)
        check_projection(BLOCKS, rows, 2048, 13 * 256, 256)


@pytest.mark.parametrize("rows", [64, 512, 8192])
def test_hoppers_gate_quantises_only_for_a_weight_in_blocks(rows):
    sizes = rows, 24_576, 4096, 132  # Qwen3-8B on an H200
    assert tiles.fused_quant_tile(True, *sizes) in tiles.WIDE
    assert tiles.fused_quant_tile(False, *sizes) is None


@pytest.mark.parametrize(("m", "n"), [(3, 256), (70, 144)])
def test_a_matmul_that_cannot_quantise_its_output_returns_it_plain(m, n):
    weight, x = make_weight(BLOCKS, (n, 128), BF16, DEVICE)[0], randn(m, 128)
    with chip(fp8=True):
        out = matmul(x, weight, Epilogue(activation="silu", quantise=True))
        assert torch.equal(out, ops.quantised_linear(x, weight, activation="silu"))


def test_experts_quantise_between_their_matmuls():
    x, topk_weights = randn(70, 160), torch.rand(70, 1, device=DEVICE)
    sizes = (2, 512, 160), (2, 160, 256)
    (w13, _), (w2, _) = (make_weight(BLOCKS, size, BF16, DEVICE) for size in sizes)
    up, down = (replace(w, codes=w.codes[1], scales=w.scales[1]) for w in (w13, w2))
    with chip(fp8=True):
        out = ops.quantised_experts(
            x, w13, w2, topk_weights, torch.ones_like(topk_weights, dtype=torch.int32)
        )
        intermediate = matmul(x, up, Epilogue(activation="silu", quantise=True))
        expected = matmul(intermediate, down).double() * topk_weights
    assert_matmul_close(out, expected, gated=False)


@pytest.mark.parametrize("group", [0, 128])
@pytest.mark.parametrize("before", ["LayerNorm", "gelu", "gelu_tanh"])
def test_a_layer_norm_and_a_plain_activation_quantise(before, group):
    x = (randn(37, 700) + 1)[:, 16:656]
    unquantised = x.new_empty(x.shape)
    if before == "LayerNorm":
        norm_weight, bias = randn(640), randn(640)
        out = quantise_activations(
            x, group, InputNorm(norm_weight, 0.1), norm_bias=bias, unquantised=unquantised
        )
        expected = reference.layer_norm(x, norm_weight, bias, 0.1)
    else:
        out = quantise_activations(x, group, activation=before, unquantised=unquantised)
        expected = reference.gelu(x, approximate="none" if before == "gelu" else "tanh")
    assert_rounded_to_fp8(out.codes[:37], out.scales, expected, slack=1e-5)
    assert_rounded(unquantised, expected)


@pytest.mark.parametrize("name", [CHANNELS, BLOCKS])
def test_quantising_ahead_changes_no_bit_of_a_gate_or_of_experts(name):
    x, topk_weights = randn(70, 384), torch.rand(70, 2, device=DEVICE)
    ids = torch.rand(70, 3, device=DEVICE).argsort()[:, :2].int()
    sizes = (3, 512, 384), (3, 384, 256), (512, 384)
    w13, w2, gate = (make_weight(name, size, BF16, DEVICE)[0] for size in sizes)
    with chip(fp8=True):
        assert experts_take_quantised(w13, x, 2, 3)
        assert not experts_take_quantised(w13, x[:24], 2, 3)
        quantised_x, options = (
            quantise_activations(x, w13.group),
            {"expert_map": None, "add_to": None},
        )
        out = launch_quantised_experts(
            quantised_x, w13, w2, topk_weights, ids, activation="silu", **options
        )
        assert torch.equal(out, ops.quantised_experts(x, w13, w2, topk_weights, ids))
        out = matmul(quantised_x, gate, Epilogue(activation="silu"))
        assert torch.equal(out, ops.quantised_linear(x, gate, activation="silu"))


@pytest.mark.parametrize("rank", [512, 80])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_values_of_latents_are_quantised(rank, transposed):
    latents = randn(70, 3, rank) * randn(70, 3, 1).exp()
    weight = randn(3, 160, rank)[:, 32:].mT if transposed else randn(rank, 3, 128).transpose(0, 1)
    out = empty_quantised(latents, 70, 3 * 128)
    quantise_latent_values(latents, weight, out.codes, out.scales)
    expected = torch.einsum("thr,hrv->thv", latents.double(), weight.double()).flatten(1)
    assert_rounded_to_fp8(out.codes[:70], out.scales, expected, slack=1e-5)


@pytest.mark.parametrize(
    ("size", "group", "expected"),
    [(128, 7, 128), (256, 1, 256), (64, 4, 128), (64, 7, None), (96, 4, None), (32, 4, None)],
)
def test_attention_quantises_only_whole_blocks(size, group, expected):
    assert fused_quant.attention_scale_group(size, group) == expected


def test_only_a_matmul_that_would_quantise_asks_for_it():
    weight, x = make_weight(BLOCKS, (16, 256), BF16, DEVICE)[0], randn(65, 256)
    with chip(fp8=True):
        assert fused_quant.prefers_block_scales(weight, x)
        assert not fused_quant.prefers_block_scales(weight, x[:8])
        assert not fused_quant.prefers_block_scales(
            make_weight(CHANNELS, (16, 256), BF16, DEVICE)[0], x
        )
        assert not fused_quant.prefers_block_scales(replace(weight, fp8_inputs=False), x)
        with runtime.using(replace(runtime.runtime_for("x", x), kernels={"quantised_linear": min})):
            assert not fused_quant.prefers_block_scales(weight, x)
    with chip(fp8=False):
        assert not fused_quant.prefers_block_scales(weight, x)


@pytest.mark.usefixtures("either_tiles")
@pytest.mark.parametrize("kind", ["mixed", "shared prefixes", "FP8 cache"])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_attention_quantises_each_head_or_pair(kind, size):
    requests = [(1, 400), (1, 300), (270, 400), (1, 17), (3, 90)]
    batch = batch_of(requests, head_size=size, padding_tokens=3)
    options = {"scale": batch.scale, "sinks": randn(4)}
    if kind == "FP8 cache":
        batch = replace(batch, k_cache=batch.k_cache.to(FP8), v_cache=batch.v_cache.to(FP8))
    if kind == "shared prefixes":
        share_blocks(batch, [0, 1], 256)
    expected = reference.paged_attention(*batch.tensors, **options).flatten(1)
    scales = batch.q.new_empty((len(batch.q), 2 if size == 64 else 4), dtype=torch.float32)
    chosen = runtime.runtime_for("q", batch.q)
    if kind == "FP8 cache" and DEVICE == "cpu":
        pytest.skip("a chip with FP8 widens its cache in PTX")
    with runtime.using(replace(chosen, limits=replace(chosen.limits, fp8=True))):
        plan = batch.cascade_plan() if kind == "shared prefixes" else None
        options |= {**batch.bounds, "plan": plan, "out_scales": scales}
        codes = ops.paged_attention(*batch.tensors, **options)
    assert_rounded_to_fp8(codes.flatten(1), scales, expected, slack=2**-7)


def test_bad_arguments_of_quantised_attention_are_named():
    batch = batch_of([(2, 20)])
    scales = torch.zeros(batch.q.shape[:2], device=DEVICE)
    for fp8, options, message in [
        (False, {"out_scales": scales}, "out_scales needs a chip with FP8"),
        (True, {"out_scales": scales[:1]}, "out_scales must have shape"),
        (True, {"out_scales": scales[:, :1]}, "out_scales must have shape"),
        (True, {"out_scales": scales, "out": batch.q}, "out must have dtype"),
        (True, {"out_scales": scales, "log_sums": scales}, "cannot serve log_sums"),
    ]:
        with chip(fp8=fp8), pytest.raises(ValueError, match=message):
            ops.paged_attention(*batch.tensors, **batch.bounds, scale=1.0, **options)
