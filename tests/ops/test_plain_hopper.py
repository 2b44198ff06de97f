"""The persistent Gluon kernel on plain weights, and where it takes over from cuBLAS."""

import json

import pytest

from tests.ops.helpers import assert_replays_give_the_bits_of_one_kernel_at_a_time, randn
from tests.ops.test_quantised import BF16, FP16, OWN
from tests.support import run_python
from vllm_plugin import ops
from vllm_plugin.ops import reference
from vllm_plugin.ops.matmul import dispatch
from vllm_plugin.ops.matmul.hopper import tiles
from vllm_plugin.ops.samples import assert_matmul_close


@pytest.fixture(params=["PLAIN_TO_128", "PLAIN_BEYOND"])
def gluon_alone(request, monkeypatch):
    if OWN.limits.arch != "sm_90":
        pytest.skip("needs Hopper")
    monkeypatch.delattr(dispatch, "_through_torch")
    monkeypatch.setattr(tiles, "plain_tile", lambda *_: getattr(tiles, request.param))


def check(rows, n, k, dtype, **options):
    x = randn(rows, k + 32, dtype=dtype)[:, 16:-16]
    weight = (randn(n, k + 8, dtype=dtype) * k**-0.5)[:, :k]
    expected = reference.linear(x, weight, **options)
    out = ops.linear(x, weight, settled_weight=True, **options)
    assert_matmul_close(out, expected, gated=True)


@pytest.mark.parametrize(("dtype", "activation"), [(BF16, "silu"), (FP16, "gelu_tanh")])
def test_a_gate_with_bias_norm_and_ragged_ends(gluon_alone, dtype, activation):
    n, k = 2 * 1000, 1096
    options = {"bias": randn(n, dtype=dtype), "norm_weight": randn(k, dtype=dtype)}
    for rows in 70, 128, 2900:
        check(rows, n, k, dtype, activation=activation, **options)


@pytest.mark.parametrize("k", [64, 1096])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_gate_and_a_residual_with_ragged_ends(gluon_alone, dtype, k):
    for rows in 70, 384, 2900:
        residual = randn(rows, 1016, dtype=dtype)[:, :1000]
        check(rows, 2000, k, dtype, activation="silu", add_to=residual)


def test_a_captured_chain_gives_the_bits_of_one_kernel_at_a_time(gluon_alone):
    x, up, down = randn(384, 1024), randn(4096, 1024) / 32, randn(2048, 2048) / 45

    def layers(between):
        stream = x.clone()
        for _ in range(4):
            gated = ops.linear(stream, up, activation="silu", settled_weight=True)
            between()
            ops.linear(gated, down, activation="silu", add_to=stream, settled_weight=True)
            between()
        return stream

    assert_replays_give_the_bits_of_one_kernel_at_a_time(layers)


@pytest.mark.parametrize(
    ("m", "n", "tile"),
    [
        (128, 24_576, tiles.PLAIN_TO_128),
        (512, 24_576, tiles.PLAIN_BEYOND),
        (8001, 24_576, tiles.PLAIN_BEYOND),
        (64, 24_576, None),  # a tile that is half empty
        (384, 24_576, None),
        (2049, 24_576, None),
        (128, 28_672, None),  # a second wave of 18 programs
        (1536, 22_528, None),  # full waves, but not a size that is compiled at start-up
        (8192, 9216, None),  # nor does any such size take it
        (0, 24_576, None),
    ],
)
def test_it_takes_only_shapes_that_fill_the_chip(m, n, tile):
    assert tiles.plain_tile(m, n, 132) == tile


def test_it_compiles_once_for_each_tile_and_dtype_and_leaves_the_rest_to_torch():
    report = json.loads(run_python("-m", "tests.ops.offline_plain").stdout)
    assert report == {"kernels": 4, "too large": 0, "spilled": 0, "races": [], "unsuited": 0}
