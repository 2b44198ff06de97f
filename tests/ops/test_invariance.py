"""Under VLLM_BATCH_INVARIANT=1, a token's result has the same bits in any batch."""

from dataclasses import replace

import pytest
import torch

from tests.ops.helpers import DTYPES, batch_of, check_attention, far_apart, ints, randn
from tests.support import DEVICE
from vllm_plugin import ops
from vllm_plugin.ops import reference, runtime
from vllm_plugin.ops.matmul.invariant import tiles_agree
from vllm_plugin.ops.matmul.samples import make_weight
from vllm_plugin.ops.samples import assert_experts_close, assert_matmul_close, make_experts
from vllm_plugin.ops.shapes import ExpertsShape
from vllm_plugin.ops.tiles import ProductTile, TilePolicy


@pytest.fixture
def invariant(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with runtime.using(chosen := runtime.make_runtime(torch.device(DEVICE))):
        yield chosen


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", [None, "silu"])
def test_matmuls(invariant, dtype, activation):
    x, weight = randn(300, 200, dtype=dtype), randn(2 * 75, 200, dtype=dtype) / 14
    options = {"bias": weight[:, 0].contiguous(), "norm_weight": x[0], "activation": activation}
    residual = randn(300, 75 if activation else 150, dtype=dtype)
    whole = ops.linear(x, weight, **options, add_to=residual.clone())
    expected = reference.linear(x, weight, **options, add_to=residual)
    assert_matmul_close(whole, expected, gated=bool(activation))
    for rows in slice(7, 8), slice(100, 113), slice(3, 90):
        part = ops.linear(x[rows], weight, **options, add_to=residual[rows].clone())
        assert torch.equal(part, whole[rows])


@pytest.mark.parametrize(
    "name",
    [
        "FP8 in blocks",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("INT8 by channel", "NVFP4")),
    ],
)
def test_quantised_matmuls_and_experts(invariant, name):
    """In fp32, since rounding to bf16 would hide most differences on the interpreter."""
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
    limits = replace(
        invariant.limits, multiprocessors=132, fp8=invariant.limits.fp8 or DEVICE == "cpu"
    )
    weight, values = make_weight(name, (32, 1024), dtype, DEVICE)  # a K that would be split
    weight = replace(weight, int8_inputs="INT8" in name)
    x = randn(1024, 1024, dtype=dtype)
    options = {"norm_weight": x[0], "activation": "silu"}
    few, _, _, shares, ids = make_experts(ExpertsShape(4, 128, 128, 2, dtype), 40, DEVICE)
    w13, w2 = (make_weight(name, (4, n, 128), dtype, DEVICE)[0] for n in (256, 128))
    with runtime.using(replace(invariant, limits=limits)):
        whole = ops.quantised_linear(x, weight, **options)
        assert_matmul_close(whole, reference.linear(x, values, **options), gated=True)
        of_all = ops.quantised_experts(few, w13, w2, shares, ids)
        for rows in slice(7, 8), slice(3, 39):
            assert torch.equal(ops.quantised_linear(x[rows], weight, **options), whole[rows])
            part = ops.quantised_experts(few[rows], w13, w2, shares[rows], ids[rows])
            assert torch.equal(part, of_all[rows])


def test_matmuls_over_several_launch_groups_with_offsets_that_pass_32_bits(invariant):
    x, weight = far_apart(3, 64), far_apart(700, 64)
    with runtime.using(replace(invariant, tiles=TilePolicy())):
        out = ops.linear(x, weight, unrounded=True)
    assert_matmul_close(out, reference.linear(x, weight), gated=False)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", [None, "silu"])
def test_every_tile_gives_a_row_the_same_bits(invariant, activation):
    x, weight = randn(1000, 336), randn(4000, 336) / 18
    whole = ops.linear(x, weight, activation=activation)
    expected = reference.linear(x, weight, activation=activation)
    assert_matmul_close(whole, expected, gated=bool(activation))
    for rows in 5, 100, 200, 400:
        assert torch.equal(ops.linear(x[-rows:], weight, activation=activation), whole[-rows:])
    unaligned = torch.cat([x, x[:, :1]], dim=1)[:, :-1]
    assert torch.equal(ops.linear(unaligned, weight, activation=activation), whole)


def test_tiles_that_sum_in_different_orders_are_noticed(invariant):
    class Uneven(TilePolicy):
        def invariant_product(self, shape, rows, limits):
            return ProductTile(64, 128, 128 if rows > 128 else 64, warps=4)

    assert tiles_agree(invariant, torch.bfloat16, torch.device(DEVICE))
    if DEVICE == "cpu":  # Tensor cores add in one order at any BLOCK_K.
        uneven = replace(invariant, tiles=Uneven())
        assert not tiles_agree(uneven, torch.bfloat16, torch.device(DEVICE))


def attend_in_pieces(batch, ends, **options):
    """The first request's tokens in several calls, as chunks and decode steps bring them."""
    q, k, v, table, _, (length, *_) = batch.tensors
    first, pieces = int(length) - ends[-1], []
    for start, end in zip([0, *ends], ends, strict=False):
        lengths = ints([0, end - start]), ints([first + end])
        bounds = {"max_query_len": end - start, "max_seq_len": first + end, "scale": batch.scale}
        pieces.append(
            ops.paged_attention(q[start:end], k, v, table[:1], *lengths, **bounds, **options)
        )
    return torch.cat(pieces)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("options", [{}, {"window": 200, "softcap": 4.0}], ids=str)
def test_attention(invariant, dtype, options):
    batch = batch_of([(150, 1200), (1, 700), (5, 5)], dtype=dtype)
    whole = check_attention(batch, **options)
    assert torch.equal(attend_in_pieces(batch, [37, 148, 149, 150], **options), whole[:150])


def test_attention_differs_without_the_flag(splitting):
    batch = batch_of([(3, 400), (1, 300)], dtype=torch.float32)
    assert not torch.equal(attend_in_pieces(batch, [1, 2, 3]), check_attention(batch)[:3])


def test_experts(invariant):
    x, w13, w2, *topk = make_experts(ExpertsShape(6, 96, 80, 3, torch.bfloat16), 150, DEVICE)
    whole = ops.fused_experts(x, w13, w2, *topk)
    assert_experts_close(whole, reference.fused_experts(x, w13, w2, *topk))
    for rows in slice(9, 10), slice(40, 57):
        part = ops.fused_experts(x[rows], w13, w2, *(each[rows] for each in topk))
        assert torch.equal(part, whole[rows])
