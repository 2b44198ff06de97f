"""The Gluon kernels for quantised linear layers, in every tile and format."""

from dataclasses import replace

import pytest
import torch

from tests.ops.helpers import assert_replays_give_the_bits_of_one_kernel_at_a_time, randn
from tests.ops.test_quantised import BF16, FP16, OWN, every_nvfp4_number, values_of
from tests.support import DEVICE
from vllm_plugin import ops
from vllm_plugin.ops import reference
from vllm_plugin.ops.matmul import dispatch
from vllm_plugin.ops.matmul.activation_quant import quantise_activations, quantise_to_int8
from vllm_plugin.ops.matmul.hopper import tiles
from vllm_plugin.ops.matmul.input_norm import NO_NORM, InputNorm
from vllm_plugin.ops.matmul.quantised import launch as portable
from vllm_plugin.ops.matmul.samples import SAMPLES, make_weight
from vllm_plugin.ops.quantised import weights
from vllm_plugin.ops.samples import assert_matmul_close
from vllm_plugin.ops.shapes import FP8

CHANNELS, BLOCKS, AWQ = "FP8 by channel", "FP8 in blocks", "INT4 in groups of 128 with zero points"
W8A8 = "INT8 by channel"
# Only the small-M kernel takes these.
SMALL_M_ONLY = {name for name, each in SAMPLES.items() if each in ("mxfp8", "grouped_int8")}
CASES = [
    (name, dtype)
    for name, each in SAMPLES.items()
    for dtype in (BF16, FP16)
    if each.on_hopper and dtype in each.dtypes
]
FP8_TILES = [*tiles.FP8_TO_64, *tiles.FP8_BEYOND]
INT4_TILES = sorted({*tiles.INT4_BEYOND}.union(*tiles.INT4_BY_ROWS.values()))
TILES = [(CHANNELS, tile) for tile in FP8_TILES] + [(AWQ, tile) for tile in INT4_TILES]
TILES += [(name, tile) for name in ("MXFP4", "NVFP4") for tile in INT4_TILES]
TILES += [(W8A8, tile) for tile in FP8_TILES]
TILES += [(BLOCKS, tile) for tile in [*tiles.BLOCKS_TO_64, *tiles.BLOCKS_BEYOND]]


@pytest.fixture
def gluon_alone(monkeypatch):
    if OWN.limits.arch != "sm_90":
        pytest.skip("needs Hopper")
    monkeypatch.delattr(portable, "launch_matmul")
    monkeypatch.delattr(dispatch, "dequantise_weight")


def sample(name, shape, dtype=BF16):
    weight, values = make_weight(name, shape, dtype, DEVICE)
    return replace(weight, int8_inputs=name == W8A8), values


def quantised_for(weight, x, norm=NO_NORM):
    if weight.int8_inputs:
        return quantise_to_int8(x, norm)
    return quantise_activations(x, weight.group, norm)


def check(x, weight, values, norm_weight=None, **options):
    """Against x as the kernel gets it. test_quantised.py checks its quantisation."""
    norm = {"norm_weight": norm_weight, "eps": 0.1, "norm_offset": 1.0}
    if weight.format.bits == 8 and len(x) > tiles.SMALL_M:
        quantised_x = quantised_for(weight, x, InputNorm(*norm.values()))
        expected = reference.linear(values_of(quantised_x), values, **options)
    else:
        expected = reference.linear(x, values, **norm, **options)
    out = ops.quantised_linear(x, weight, **norm, **options)
    assert_matmul_close(out, expected, gated="activation" in options)
    assert not weight.semaphores.any()


@pytest.mark.usefixtures("gluon_alone")
@pytest.mark.parametrize(
    ("name", "dtype", "rows"),
    [(*case, m) for case in CASES for m in (1, 5, 45) if m < 45 or case[0] not in SMALL_M_ONLY],
)
def test_a_matmul_with_norm_epilogue_and_ragged_ends(name, dtype, rows):
    n = 384 if name == BLOCKS else 77 if rows <= tiles.SMALL_M else 88
    k = 33 * 128 + (0 if rows <= tiles.SMALL_M else 32)
    weight, values = sample(name, (2 * n, k), dtype)
    check(
        randn(rows, k + 32, dtype=dtype)[:, 16:-16], weight, values, randn(k, dtype=dtype),
        bias=randn(2 * n, dtype=dtype), activation="silu",
        add_to=randn(rows, 400, dtype=dtype)[:, :n],
    )  # fmt: skip


@pytest.mark.usefixtures("gluon_alone")
@pytest.mark.parametrize("name", [CHANNELS, AWQ, "NVFP4", W8A8])
@pytest.mark.parametrize("k", [256, 2048])
def test_a_k_that_is_all_loaded_before_the_loop(name, k):
    weight, values = sample(name, (64, k))
    for rows in 1, 5:
        check(randn(rows, k), weight, values, randn(k))


@pytest.mark.usefixtures("gluon_alone")
@pytest.mark.parametrize(("name", "tile"), TILES, ids=str)
def test_each_tile_split_and_over_several_launch_groups(monkeypatch, name, tile):
    monkeypatch.setattr(tiles, "_fastest", lambda *_: tile)
    weight, values = sample(name, (2000, 25 * 128))
    for rows in 9, 70, 2900:
        check(randn(rows, weight.k), weight, values, add_to=randn(rows, 2000))


@pytest.mark.usefixtures("gluon_alone")
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_fp8_number_is_exact(dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=DEVICE).repeat(128, 1).T.contiguous()
    codes = torch.where(codes & 127 == 127, 0, codes).view(FP8)  # not NaN
    weight = weights.fp8_weight(codes, torch.ones(256, 1, device=DEVICE))
    for x in torch.eye(128, dtype=dtype, device=DEVICE).split(8):
        assert torch.equal(ops.quantised_linear(x, weight).T, codes.to(dtype)[:, :8])


def read_back(weight, rows, dtype):
    """Multiply the identity matrix, in batches of `rows`."""
    batches = torch.eye(weight.k, dtype=dtype, device=DEVICE).split(rows)
    return torch.cat([ops.quantised_linear(x, weight) for x in batches]).T


@pytest.mark.usefixtures("gluon_alone")
@pytest.mark.parametrize("rows", [8, 64])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_nvfp4_code_is_exact_with_every_scale(dtype, rows):
    weight, values = every_nvfp4_number()
    assert torch.equal(read_back(weight, rows, dtype).float(), values)


@pytest.mark.usefixtures("gluon_alone")
@pytest.mark.parametrize("rows", [8, 64])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_int8_number_is_exact(dtype, rows):
    codes = (torch.arange(256)[:, None] + 3 * torch.arange(128)).to(DEVICE, torch.int8)
    weight = weights.int8_weight(codes, torch.ones(256, 1, device=DEVICE), int8_inputs=True)
    assert torch.equal(read_back(weight, rows, dtype), codes.to(dtype))


@pytest.mark.usefixtures("gluon_alone")
@pytest.mark.parametrize("rows", [1, 64])
@pytest.mark.parametrize("name", [CHANNELS, AWQ, "NVFP4", W8A8])
def test_captured_kernels_that_overlap_give_the_bits_of_one_at_a_time(name, rows):
    up, down = (sample(name, (size, 4096))[0] for size in (8192, 4096))
    start, norm_weight = randn(rows, 4096), randn(4096)

    def blocks(pause):
        residual = start.clone()
        for _ in range(4):
            intermediate = ops.quantised_linear(
                residual, up, norm_weight=norm_weight, activation="silu"
            )
            pause()
            ops.quantised_linear(intermediate, down, add_to=residual)
            pause()
        return residual

    assert_replays_give_the_bits_of_one_kernel_at_a_time(blocks)
