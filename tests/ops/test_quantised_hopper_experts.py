"""Quantised experts on the Gluon kernels, in every tile and format, and what leads up to those."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.ops.helpers import ints, randn
from tests.ops.test_fused_quant import assert_rounded_to_fp8
from tests.ops.test_quantised import BF16, OWN, needs_fp8, values_of
from tests.ops.test_quantised_hopper import (
    AWQ,
    BLOCKS,
    CASES,
    CHANNELS,
    SMALL_M_ONLY,
    W8A8,
    quantised_for,
    sample,
)
from tests.support import DEVICE
from vllm_plugin import ops
from vllm_plugin.ops import reference, runtime
from vllm_plugin.ops.matmul.activation_quant import quantise_activations
from vllm_plugin.ops.matmul.hopper import expert_tiles, launch
from vllm_plugin.ops.matmul.hopper.tiles import SMALL_M
from vllm_plugin.ops.matmul.samples import SAMPLES
from vllm_plugin.ops.moe import quantised
from vllm_plugin.ops.moe.fused import sort_by_expert
from vllm_plugin.ops.moe.gather import gather_by_expert
from vllm_plugin.ops.policies import WrappedTiles
from vllm_plugin.ops.samples import assert_experts_close

EXPERTS = 5
PLACES = [3, -1, 0, 4, 1, -1, -1]  # Expert 2 gets no token, and three ids are on another rank.
BLOCK_MS = {4: expert_tiles.FOUR_BIT_EXPERTS, 8: expert_tiles.FP8_EXPERTS}
PATHS = [(1, 2), (SMALL_M, 21), (64, 21)]  # BLOCK_M and tokens
TILES = [
    (name, block_m)
    for name in (BLOCKS, CHANNELS, W8A8, AWQ, "MXFP4", "NVFP4")
    for block_m in BLOCK_MS[SAMPLES[name].bits]
]


class FixedBlockM(WrappedTiles):
    def __init__(self, block_m):
        super().__init__(OWN.tiles)
        self.block_m = block_m

    def hopper_experts_block_m(self, *_):
        return self.block_m


@pytest.fixture
def gluon_alone(monkeypatch):
    if OWN.limits.arch != "sm_90":
        pytest.skip("needs Hopper")
    monkeypatch.delattr(quantised, "launch_matmul")


def make_layer(name, tokens, top_k=3, dtype=BF16):
    """Return the op's arguments, the reference's, and their options. K has a ragged last step."""
    hidden, inner = (1152, 384) if SAMPLES[name].bits == 8 else (1120, 352)
    shapes = (EXPERTS, 2 * inner, hidden), (EXPERTS, hidden, inner)
    w13, w2 = (sample(name, shape, dtype) for shape in shapes)
    x = randn(tokens, hidden + 32, dtype=dtype)[:, 16:-16]
    ids = torch.randint(len(PLACES), (tokens, top_k), device=DEVICE)
    ids[0, 0] = 0
    topk = torch.rand(tokens, top_k, device=DEVICE), ids
    options = {
        "w13_bias": randn(EXPERTS, 2 * inner, dtype=dtype),
        "w2_bias": randn(EXPERTS, hidden, dtype=dtype),
        "activation": "swigluoai" if name == "MXFP4" else "silu",
        "expert_map": ints(PLACES),
        "add_to": randn(tokens, hidden + 16, dtype=dtype)[:, :hidden],
    }
    return *((x, up, down, *topk) for up, down in zip(w13, w2, strict=True)), options


def assert_rounded_to_int8(codes, scales, expected, slack):
    """As `assert_rounded_to_fp8`, with a scale for each row."""
    assert codes.dtype == torch.int8
    assert (codes.abs().amax(1) == 127).all()
    allowed = scales / 2 + slack * expected.abs().amax(1, keepdim=True)
    assert ((codes * scales - expected).abs() <= allowed).all()


def check_quantised_inputs(arguments, exact, options):
    """Check each matmul on the input that it got, since one rounding could go either way."""
    (x, w13, w2, topk_weights, ids), expected = exact, options["add_to"].double()
    with mock.patch.object(launch, "launch_persistent", wraps=launch.launch_persistent) as spy:
        out = ops.quantised_experts(*arguments, **options)
    gated, x = spy.call_args.args[2], values_of(quantised_for(arguments[1], x))
    assert_rounded = assert_rounded_to_int8 if arguments[1].int8_inputs else assert_rounded_to_fp8
    experts, start = options["expert_map"][ids], 0
    for expert in experts[experts >= 0].unique().tolist():
        token, rank = (experts == expert).nonzero().unbind(1)
        rows, start = slice(start, start + len(token)), start + len(token)
        up = reference.linear(x[token], w13[expert], options["w13_bias"][expert], activation="silu")
        assert_rounded(gated.codes[rows], gated.scales[rows], up, slack=2**-7)
        down = reference.linear(values_of(gated)[rows], w2[expert], options["w2_bias"][expert])
        expected.index_add_(0, token, topk_weights[token, rank, None] * down)
    assert_experts_close(out, expected)


def check(block_m, arguments, exact, options):
    with runtime.using(replace(OWN, tiles=FixedBlockM(block_m))):
        if arguments[1].format.bits == 8 and block_m > SMALL_M:
            check_quantised_inputs(arguments, exact, options)
        else:
            expected = reference.fused_experts(*exact, **options)
            assert_experts_close(ops.quantised_experts(*arguments, **options), expected)


@pytest.mark.usefixtures("gluon_alone")
@pytest.mark.parametrize(
    ("name", "dtype", "block_m", "tokens"),
    [(*case, *path) for case in CASES for path in PATHS[: 2 if case[0] in SMALL_M_ONLY else 3]],
)
def test_each_format_on_each_kernel(name, dtype, block_m, tokens):
    check(block_m, *make_layer(name, tokens, dtype=dtype))


@pytest.mark.usefixtures("gluon_alone")
@pytest.mark.parametrize(("name", "block_m"), TILES)
def test_each_persistent_tile_over_several_work_tiles(name, block_m):
    check(block_m, *make_layer(name, 5 * block_m))


@pytest.mark.usefixtures("gluon_alone")
@pytest.mark.parametrize("top_k", [1, 4, 8, 10, expert_tiles.MAX_SUMMED_IDS + 1])
@pytest.mark.parametrize("name", [BLOCKS, "MXFP4", "NVFP4"])
def test_one_token_sums_any_number_of_experts(name, top_k):
    check(1, *make_layer(name, 1, top_k))


@pytest.mark.usefixtures("gluon_alone")
@pytest.mark.parametrize("block_m", [1, SMALL_M, 64])
def test_a_rank_without_a_chosen_expert_adds_nothing(block_m):
    arguments, _, options = make_layer("MXFP4", 2)
    options["expert_map"].fill_(-1)
    expected = options["add_to"].clone()
    with runtime.using(replace(OWN, tiles=FixedBlockM(block_m))):
        assert torch.equal(ops.quantised_experts(*arguments, **options), expected)


@pytest.mark.usefixtures("gluon_alone")
def test_experts_ask_for_a_quantised_input_only_where_they_would_quantise_it():
    (x, w13, w2, *topk), _, _ = make_layer(BLOCKS, 40)
    assert quantised.experts_take_quantised(w13, x, 3, EXPERTS)
    assert not quantised.experts_take_quantised(w13, x[:1], 3, EXPERTS)
    out = quantised.launch_quantised_experts(
        quantise_activations(x, w13.group), w13, w2, *topk,
        activation="silu", expert_map=None, add_to=None,
    )  # fmt: skip
    assert torch.equal(out, ops.quantised_experts(x, w13, w2, *topk))


@pytest.mark.parametrize("fp8", [False, pytest.param(True, marks=needs_fp8)])
@pytest.mark.parametrize(("tokens", "k", "block_m"), [(90, 4128, 64), (1200, 160, 2)])
def test_gathering_sorts_rows_by_expert_and_drops_empty_records(tokens, k, block_m, fp8):
    x, ids = randn(tokens, k + 16)[:, :k], torch.randint(len(PLACES), (tokens, 3), device=DEVICE)
    ranges, experts = {"IDS": len(PLACES), "EXPERTS": EXPERTS}, ints(PLACES)[ids].flatten()
    order, records = sort_by_expert(OWN, (ids, ints(PLACES)), ranges, block_m)
    x = quantise_activations(x, 128) if fp8 else x
    out, kept = gather_by_expert(OWN, x, order, records, 3)

    x, out = (values_of(each) if fp8 else each for each in (x, out))
    token = experts.argsort(stable=True)[(experts < 0).sum() :] // 3
    assert torch.equal(out[: len(token)], x[token])
    expected, start = [], 0
    for expert in range(EXPERTS):
        end = start + int((experts == expert).sum())
        expected += [[expert, at, min(end - at, block_m)] for at in range(start, end, block_m)]
        start = end
    assert kept[1:].view(-1, 3)[: kept[0]].tolist() == expected
