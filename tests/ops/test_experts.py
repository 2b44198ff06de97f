from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.helpers import DTYPES, far_apart, ints, randn
from tests.support import DEVICE
from vllm_plugin import ops
from vllm_plugin.ops import reference, runtime
from vllm_plugin.ops.samples import (
    EXPERT_VARIANTS,
    assert_experts_close,
    assert_rounded,
    make_expert_variant,
    make_experts,
)
from vllm_plugin.ops.shapes import ExpertsShape
from vllm_plugin.ops.tiles import ExpertTile, TilePolicy

SHAPE = ExpertsShape(experts=6, hidden=80, inner=48, top_k=3, dtype=torch.bfloat16)


def check_routing(logits, top_k, **options):
    weights, ids = ops.route_experts(logits, top_k, **options)
    expected_weights, expected_ids = reference.route_experts(logits, top_k, **options)
    assert torch.equal(ids.long(), expected_ids)
    assert_rounded(weights, expected_weights)


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (8, 2), (60, 4), (128, 8), (1000, 10)])
def test_softmax_routing(experts, top_k, renormalize):
    check_routing(3 * randn(19, experts + 8)[:, :experts], top_k, renormalize=renormalize)


@pytest.mark.parametrize(
    ("experts", "groups", "top_groups"), [(256, 8, 4), (160, 8, 3), (36, 3, 2), (384, 1, 1)]
)
def test_groups_by_their_best_score_and_by_their_best_two_with_a_bias(experts, groups, top_groups):
    logits = randn(19, experts, dtype=torch.float32)
    options = {"groups": groups, "top_groups": top_groups, "scale": 2.5}
    check_routing(logits, 6, renormalize=False, **options)
    bias = randn(experts, dtype=torch.float32) / 4 - 2  # so that a masked zero would win
    check_routing(logits, 6, renormalize=True, scoring="sigmoid", bias=bias, **options)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("biased", [False, True])
def test_bad_numbers_choose_distinct_experts_with_finite_weights(scoring, biased):
    logits = torch.tensor([torch.nan, -torch.inf, torch.inf, 0], device=DEVICE)[:, None]
    bias = torch.full((36,), torch.nan, device=DEVICE) if biased else None
    options = {"scoring": scoring, "bias": bias, "groups": 3, "top_groups": 2}
    weights, ids = ops.route_experts(logits.repeat(1, 36), 14, renormalize=True, **options)
    assert ids.tolist() == [list(range(14))] * 4
    assert weights.isfinite().all()


@pytest.fixture(params=["GEMV", "grouped"])
def either_path(request):
    """Tiles so small that these shapes take several, and fill none."""
    rows = 1 if request.param == "GEMV" else 16
    chosen = runtime.make_runtime(torch.device(DEVICE))

    class Small(type(chosen.tiles) if DEVICE == "cpu" else TilePolicy):
        def experts(self, shape, tokens, limits):
            return ExpertTile(rows, 32, 64, 2, 2), ExpertTile(rows, 64, 32, 2, 2)

    with runtime.using(replace(chosen, tiles=Small())):
        yield


def check(*inputs, **options):
    expected = reference.fused_experts(*inputs, **options)
    out = ops.fused_experts(*inputs, **options)
    assert_experts_close(out, expected)
    return out


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_experts_equal_the_reference(either_path, dtype, activation):
    check(*make_experts(SHAPE._replace(dtype=dtype), 5, DEVICE), activation=activation)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("model", EXPERT_VARIANTS)
def test_other_kinds_of_expert_equal_the_reference(either_path, model, dtype):
    inputs, options = make_expert_variant(model, SHAPE._replace(dtype=dtype), 5, DEVICE)
    check(*inputs, **options)


@pytest.mark.parametrize(("activation", "rows"), [("silu", 96), ("relu2_no_mul", 48)])
def test_a_weight_on_the_input_leaves_out_the_biases_which_may_be_views(
    either_path, activation, rows
):
    x, w13, w2, *topk = make_experts(SHAPE, 5, DEVICE)
    biases = {"w13_bias": randn(6, 128)[:, :rows], "w2_bias": randn(6, 128)[:, :80]}
    check(x, w13[:, :rows], w2, *topk, **biases, activation=activation, weight_on_input=True)


@pytest.mark.parametrize("weight_on_input", [False, True])
def test_an_expert_of_another_rank_adds_no_bias(either_path, weight_on_input):
    (x, w13, w2, weights, _), options = make_expert_variant("gpt-oss", SHAPE, 3, DEVICE)
    ids = ints([[0, -1, 2], [1, 0, 3], [5, 3, 2]])
    options |= {"expert_map": ints([-1, 4, -1, 1, -1, 2]), "weight_on_input": weight_on_input}
    weights[0] = options["w13_bias"][[0, 3, 5]] = options["w2_bias"][[0, 3, 5]] = torch.nan
    assert not check(x, w13, w2, weights, ids, **options)[0].any()


@settings(max_examples=8)
@given(st.integers(0, 900), st.sampled_from([(3, 1), (7, 3), (19, 5)]))
def test_any_batch_at_the_chosen_tiles(tokens, sizes):
    shape = SHAPE._replace(experts=sizes[0], top_k=sizes[1])
    check(*make_experts(shape, tokens, DEVICE))


def test_every_token_on_one_expert_and_twice(either_path):
    x, w13, w2, weights, ids = make_experts(SHAPE, 12, DEVICE)
    check(x, w13, w2, weights, torch.full_like(ids, 4))


def test_ids_of_no_expert_add_nothing_and_unchosen_experts_are_not_read(either_path):
    x, w13, w2, weights, _ = make_experts(SHAPE, 3, DEVICE)
    ids = ints([[-1, -1, -1], [2, -1, 5], [-1, 1, 2]], torch.int64)
    x[0] = weights[ids < 0] = w13[[0, 3, 4]] = w2[[0, 3, 4]] = torch.nan
    assert not check(x, w13, w2, weights, ids)[0].any()


def test_two_ranks_expert_maps_add_up_in_a_view(either_path):
    x, w13, w2, *topk = make_experts(SHAPE, 7, DEVICE)
    wide = torch.zeros(7, 112, dtype=x.dtype, device=DEVICE)
    for rank, places in enumerate(([0, -1, 1, -1, 2, -1], [-1, 0, -1, 1, -1, 2])):
        check(x, w13[rank::2], w2[rank::2], *topk, expert_map=ints(places), add_to=wide[:, 16:96])
    assert_experts_close(wide[:, 16:96], reference.fused_experts(x, w13, w2, *topk))
    assert not wide[:, :16].any()
    assert not wide[:, 96:].any()


def test_offsets_that_pass_32_bits(either_path):
    w13, w2 = far_apart(3, 96, 80).div_(9), far_apart(3, 80, 48).div_(7)
    topk = torch.rand(3, 2, device=DEVICE), ints([[2, 0], [1, 2], [2, 1]])
    check(far_apart(3, 80), w13, w2, *topk)


def test_a_token_gets_the_same_bits_among_other_neighbours(either_path):
    x, w13, w2, weights, ids = make_experts(SHAPE, 12, DEVICE)
    flipped = ops.fused_experts(x.flip(0), w13, w2, weights.flip(0), ids.flip(0))
    assert torch.equal(flipped.flip(0), ops.fused_experts(x, w13, w2, weights, ids))


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(128, 2048, 768, 8), (64, 2048, 1408, 6)])
def test_real_sizes(sizes):
    for tokens in 1, 2, 64, 250, 600, 3000:
        check(*make_experts(ExpertsShape(*sizes, torch.bfloat16), tokens, DEVICE))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        ("gpt-oss", (32, 2880, 2880, 4)),
        ("Llama 4", (4, 5120, 8192, 1)),
        ("Nemotron-H", (128, 2688, 1856, 6)),
    ],
)
def test_other_kinds_of_expert_at_real_sizes(model, sizes):
    for tokens in 1, 2, 20, 64, 250, 600, 3000:
        shape = ExpertsShape(*sizes, torch.bfloat16)
        inputs, options = make_expert_variant(model, shape, tokens, DEVICE)
        check(*inputs, **options)


def test_a_wrong_argument_is_named():
    x, w13, w2, weights, ids = make_experts(SHAPE, 2, DEVICE)
    with pytest.raises(ValueError, match=r"^w13"):
        ops.fused_experts(x, w13[:, :48], w2, weights, ids)
    with pytest.raises(ValueError, match=r"^w13"):
        ops.fused_experts(x, w13, w2, weights, ids, activation="relu2_no_mul")
    with pytest.raises(ValueError, match=r"^interleaved"):
        ops.fused_experts(x, w13, w2, weights, ids, activation="relu2_no_mul", interleaved=True)
    with pytest.raises(ValueError, match=r"^w2_bias"):
        ops.fused_experts(x, w13, w2, weights, ids, w2_bias=randn(6, 96))
    with pytest.raises(ValueError, match=r"^topk_weights"):
        ops.fused_experts(x, w13, w2, weights[:, :2], ids)
    with pytest.raises(ValueError, match=r"^top_k"):
        ops.route_experts(x, 81, renormalize=True)
    with pytest.raises(ValueError, match=r"^groups"):
        ops.route_experts(x, 2, renormalize=True, groups=3)
