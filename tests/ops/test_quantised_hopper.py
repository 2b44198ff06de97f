"""The Gluon kernels for quantised linear layers, in every tile and format."""

import pytest
import torch

from tests.ops.helpers import randn
from tests.ops.test_quantised import BF16, FP16, OWN, values_of
from tests.support import DEVICE
from vllm_plugin import ops
from vllm_plugin.ops import reference
from vllm_plugin.ops.matmul.activation_quant import round_inputs
from vllm_plugin.ops.matmul.hopper import tiles
from vllm_plugin.ops.matmul.linear import InputNorm
from vllm_plugin.ops.matmul.quantised import linear
from vllm_plugin.ops.matmul.samples import FORMATS, make_weight
from vllm_plugin.ops.quantised import weights
from vllm_plugin.ops.samples import assert_product_close
from vllm_plugin.ops.shapes import FP8

CHANNELS, BLOCKS, AWQ = "FP8 by channel", "FP8 in blocks", "INT4 in groups of 128 with zero points"
CASES = [(name, dtype) for name in FORMATS if name != "MXFP4" for dtype in (BF16, FP16)]
FP8_TILES = [*tiles.FP8_TO_64, *tiles.FP8_BEYOND]
INT4_TILES = sorted({*tiles.INT4_BEYOND}.union(*tiles.INT4_BY_ROWS.values()))
TILES = [(CHANNELS, tile) for tile in FP8_TILES] + [(AWQ, tile) for tile in INT4_TILES]
TILES += [(BLOCKS, tile) for tile in [*tiles.BLOCKS_TO_64, *tiles.BLOCKS_BEYOND]]


@pytest.fixture
def gluon_alone(monkeypatch):
    if OWN.limits.arch != "sm_90":
        pytest.skip("needs Hopper")
    monkeypatch.delattr(linear, "launch_product")
    monkeypatch.delattr(linear, "expand_weight")


def check(x, weight, values, norm_weight=None, **options):
    """Against x as the kernel gets it. test_quantised.py checks the rounding."""
    norm = {"norm_weight": norm_weight, "eps": 0.1, "norm_offset": 1.0}
    if weight.kind == "fp8" and len(x) > tiles.FEW_ROWS:
        rounded = round_inputs(x, weight.group, InputNorm(*norm.values()))
        expected = reference.linear(values_of(rounded), values, **options)
    else:
        expected = reference.linear(x, values, **norm, **options)
    out = ops.quantised_linear(x, weight, **norm, **options)
    assert_product_close(out, expected, gated="activation" in options)
    assert not weight.arrivals.any()


@pytest.mark.usefixtures("gluon_alone")
@pytest.mark.parametrize("rows", [1, 5, 45])
@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_a_product_with_all_its_neighbours_and_ragged_ends(name, dtype, rows):
    outputs = 384 if name == BLOCKS else 77 if rows <= tiles.FEW_ROWS else 88
    depth = 33 * 128 + (0 if rows <= tiles.FEW_ROWS else 32)
    weight, values = make_weight(name, (2 * outputs, depth), dtype, DEVICE)
    check(
        randn(rows, depth + 32, dtype=dtype)[:, 16:-16], weight, values, randn(depth, dtype=dtype),
        bias=randn(2 * outputs, dtype=dtype), activation="silu",
        add_to=randn(rows, 400, dtype=dtype)[:, :outputs],
    )  # fmt: skip


@pytest.mark.usefixtures("gluon_alone")
@pytest.mark.parametrize("name", [CHANNELS, AWQ])
@pytest.mark.parametrize("depth", [256, 2048])
def test_a_depth_that_is_all_loaded_before_the_loop(name, depth):
    weight, values = make_weight(name, (64, depth), BF16, DEVICE)
    for rows in 1, 5:
        check(randn(rows, depth), weight, values, randn(depth))


@pytest.mark.usefixtures("gluon_alone")
@pytest.mark.parametrize(("name", "tile"), TILES, ids=str)
def test_each_tile_split_and_over_several_bands(monkeypatch, name, tile):
    monkeypatch.setattr(tiles, "_fastest", lambda *_: tile)
    weight, values = make_weight(name, (2000, 25 * 128), BF16, DEVICE)
    for rows in 9, 70, 2900:
        check(randn(rows, weight.depth), weight, values, add_to=randn(rows, 2000))


@pytest.mark.usefixtures("gluon_alone")
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_fp8_number_is_exact(dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=DEVICE).repeat(128, 1).T.contiguous()
    codes = torch.where(codes & 127 == 127, 0, codes).view(FP8)  # not NaN
    weight = weights.fp8_weight(codes, torch.ones(256, 1, device=DEVICE))
    for x in torch.eye(128, dtype=dtype, device=DEVICE).split(8):
        assert torch.equal(ops.quantised_linear(x, weight).T, codes.to(dtype)[:, :8])


@pytest.mark.usefixtures("gluon_alone")
@pytest.mark.parametrize("rows", [1, 64])
@pytest.mark.parametrize("name", [CHANNELS, AWQ])
def test_captured_kernels_that_overlap_give_the_bits_of_one_at_a_time(name, rows):
    up, down = (make_weight(name, (size, 4096), BF16, DEVICE)[0] for size in (8192, 4096))
    start, gain = randn(rows, 4096), randn(4096)

    def blocks(pause):
        stream = start.clone()
        for _ in range(4):
            inner = ops.quantised_linear(stream, up, norm_weight=gain, activation="silu")
            pause()
            ops.quantised_linear(inner, down, add_to=stream)
            pause()
        return stream

    expected, differences = blocks(torch.cuda.synchronize), torch.zeros((), device=DEVICE)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = blocks(lambda: None)
    for _ in range(200):
        graph.replay()
        differences += (out != expected).any()
    assert differences == 0
