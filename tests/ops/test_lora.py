"""LoRA's kernels against adapters that are merged into the weight in float64."""

from dataclasses import replace

import pytest
import torch

from tests.ops.helpers import DTYPES, far_apart, ints, randn
from tests.ops.test_linear import KERNELS, SMALL_M, weights, with_tile
from tests.support import DEVICE
from vllm_plugin import ops
from vllm_plugin.conformance.kernels import check_op
from vllm_plugin.ops import reference, runtime
from vllm_plugin.ops.lora.samples import make_adapters, make_expert_adapters
from vllm_plugin.ops.matmul.samples import make_weight
from vllm_plugin.ops.samples import (
    EXPERT_VARIANTS,
    assert_experts_close,
    assert_matmul_close,
    make_expert_variant,
    make_experts,
)
from vllm_plugin.ops.shapes import ExpertsShape
from vllm_plugin.ops.tiles import ProductTile, TilePolicy

slow = pytest.mark.slow
WAYS = [*KERNELS[:2], *KERNELS[3:], (None, 5)]  # within each matmul kernel, and around torch's
each_way = pytest.mark.parametrize(("tile", "rows"), WAYS)


def check(tile, x, weight, adapters, **options):
    expected = reference.lora_linear(x, weight, adapters, **options)
    with with_tile(tile):
        out = ops.lora_linear(x, weight, adapters, **options)
    assert_matmul_close(out, expected, gated="activation" in options)
    return out


@pytest.mark.parametrize("dtype", [DTYPES[0], *(pytest.param(d, marks=slow) for d in DTYPES[1:])])
@pytest.mark.parametrize(
    ("tile", "rows"), [*WAYS, *(pytest.param(SMALL_M, rows, marks=slow) for rows in (64, 70))]
)
def test_a_decoder_layers_matmuls(tile, rows, dtype):
    x, weight = 3 * randn(rows, 300, dtype=dtype), weights(72, 300, dtype)
    norm = {"norm_weight": randn(300, dtype=dtype), "eps": 0.5, "norm_offset": 1.0}
    qkv, gated, whole = (
        make_adapters(x, widths, 300, slots=2) for widths in ([44, 14, 14], [36, 36], [72])
    )
    check(tile, x, weight, qkv, bias=randn(72, dtype=dtype), **norm)
    check(tile, x, weight, gated, activation="silu", **norm)
    residual = randn(rows, 72, dtype=dtype)
    assert check(tile, x, weight, whole, add_to=residual) is residual


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_gated_matmul_whose_tile_is_widened(dtype):
    x, weight = randn(7, 1000, dtype=dtype), weights(24_576, 1000, dtype)
    adapters, narrow = make_adapters(x, [12_288] * 2, 1000), ProductTile(8, 16, 128, warps=4)
    check(narrow, x, weight, adapters, activation="silu", norm_weight=randn(1000, dtype=dtype))


@each_way
@pytest.mark.parametrize("rank", [1, *(pytest.param(rank, marks=slow) for rank in (8, 80))])
def test_other_ranks_and_one_part_under_a_gate(tile, rows, rank):
    x, weight = randn(rows, 64), weights(40, 64)
    for widths in [40], [20, 20]:
        adapters = make_adapters(x, widths, 64, rank=rank, slots=1)
        check(tile, x, weight, adapters, activation="gelu_tanh", add_to=randn(rows, 20))


@each_way
def test_tokens_without_an_adapter_get_the_bits_of_linear(tile, rows):
    x, weight = randn(rows, 64), weights(32, 64)
    a, b, _ = make_adapters(x, [32], 64, slots=2)
    a[0][0], b[0][0] = torch.nan, torch.nan
    slots = ints(([2, 0, -1, 1 << 32, -7] * 4)[:rows], torch.int64)
    with with_tile(tile):
        out, plain = ops.lora_linear(x, weight, ops.Adapters(a, b, slots)), ops.linear(x, weight)
    assert torch.equal(out[slots != 0], plain[slots != 0])
    assert out[slots == 0].isnan().all()


@pytest.mark.parametrize(("tile", "rows"), WAYS[1:])
def test_an_adapter_of_nan_spoils_no_other(tile, rows):
    x, weight = randn(rows, 64), weights(32, 64)
    adapters = make_adapters(x, [16, 16], 64, slots=2)
    expected, others = reference.lora_linear(x, weight, adapters), adapters.slots != 0
    for stack in *adapters.a, *adapters.b:
        stack[0] = torch.nan
    with with_tile(tile):
        out = ops.lora_linear(x, weight, adapters)
    assert_matmul_close(out[others], expected[others], gated=False)


@pytest.mark.parametrize(("tile", "rows"), WAYS[:2])
def test_a_large_input_of_a_norm_does_not_overflow_fp16(tile, rows):
    x, weight = 9000 * randn(rows, 64, dtype=torch.float16), weights(16, 64, torch.float16)
    check(tile, x, weight, make_adapters(x, [16], 64), norm_weight=torch.full_like(x[0], 8))


@pytest.mark.parametrize(("tile", "rows"), [WAYS[1], WAYS[3]])
def test_rows_beyond_32_bit_offsets(tile, rows):
    x, residual = far_apart(rows, 64), far_apart(rows, 32)
    check(tile, x, weights(32, 64), make_adapters(x, [32], 64), add_to=residual)


@pytest.mark.parametrize("tile", [SMALL_M, None])
def test_an_unrounded_result_and_adapters_of_another_dtype(tile):
    x, weight = randn(5, 64), weights(32, 64)
    for like in x, x.half():
        adapters = make_adapters(like, [32], 64, slots=1)
        with with_tile(tile):
            out = ops.lora_linear(x, weight, adapters, unrounded=True)
        assert out.dtype == torch.float32
        expected = reference.lora_linear(x, weight, adapters)
        assert_matmul_close(out.to(x.dtype), expected, gated=False)


@pytest.mark.parametrize("name", ["FP8 by channel", "INT4 in groups of 64"])
def test_a_quantised_weight(name):
    x, (weight, values) = randn(5, 128), make_weight(name, (128, 128), torch.bfloat16, DEVICE)
    adapters = make_adapters(x, [64, 64], 128)
    options = {"norm_weight": randn(128), "activation": "silu"}
    expected = reference.lora_linear(x, values, adapters, **options)
    assert_matmul_close(ops.lora_linear(x, weight, adapters, **options), expected, gated=True)


def test_a_target_that_replaces_linear_keeps_its_matmul():
    x, weight = randn(5, 64), weights(32, 64)
    adapters = make_adapters(x, [32], 64, slots=1)
    doubling = {"linear": lambda x, weight, bias, add_to: 2 * x @ weight.T}
    with with_tile(SMALL_M), runtime.using(replace(runtime.runtime_for("x", x), kernels=doubling)):
        out = ops.lora_linear(x, weight, adapters)
    assert_matmul_close(out, reference.lora_linear(x, 2 * weight, adapters), gated=False)


def test_no_tokens():
    x = randn(0, 64)
    adapters = make_adapters(x, [16, 16], 64)
    assert ops.lora_linear(x, weights(32, 64), adapters, activation="silu").shape == (0, 16)
    assert ops.add_lora(randn(0, 32), x, adapters).shape == (0, 32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, b, slots: (a[0], b[0], slots), "one tensor for each part"),
        (lambda a, b, slots: (a, b[:1], slots), "one tensor for each part"),
        (lambda a, b, slots: (a[:1], b[:1], slots), "must have 32 rows together, not 16"),
        (lambda a, b, slots: (a, b, slots[:2]), r"adapters.slots must have shape \[3\]"),
        (lambda a, b, slots: ([a[0], a[1][:, :8]], b, slots), r"adapters.a\[1\] must have shape"),
        (lambda a, b, slots: (a, [b[0], b[1][:2]], slots), r"adapters.b\[1\] must have shape"),
        (lambda a, b, slots: (a, [b[0], b[1].float()], slots), r"adapters.b\[1\] must have dtype"),
        (lambda a, b, slots: (a, [b[0][:, ::2], b[1]], slots), r"b\[0\] must be contiguous"),
    ],
)
def test_adapters_that_do_not_fit_are_named(change, message):
    x = randn(3, 64)
    adapters = ops.Adapters(*change(*make_adapters(x, [16, 16], 64)))
    with pytest.raises(ValueError, match=message):
        ops.lora_linear(x, weights(32, 64), adapters)


def check_experts(inputs, adapters, **options):
    expected = reference.fused_experts(*inputs, adapters=adapters, **options)
    assert_experts_close(ops.fused_experts(*inputs, adapters=adapters, **options), expected)


@pytest.mark.parametrize("model", EXPERT_VARIANTS)
def test_experts_of_every_kind_with_adapters_in_one_part_or_two(model):
    inputs, options = make_expert_variant(
        model, ExpertsShape(3, 48, 24, 2, torch.float32), 6, DEVICE
    )
    x, w13, w2, *_ = inputs
    for widths in {(w13.shape[1],), (24,) * (w13.shape[1] // 24)}:
        check_experts(inputs, make_expert_adapters(x, w2, widths, rank=8, slots=2), **options)


def test_experts_of_one_rank_that_share_the_outer_matrices():
    x, w13, w2, *topk = make_experts(ExpertsShape(4, 48, 24, 2, torch.bfloat16), 9, DEVICE)
    up, down = make_expert_adapters(x, w2[:2], [24, 24], slots=2)
    up = up._replace(a=[each[:, :1].contiguous() for each in up.a])
    down = down._replace(b=[down.b[0][:, :1].contiguous()])
    options = {"expert_map": ints([-1, 1, 0, -1]), "add_to": randn(9, 48)}
    check_experts((x, w13[:2], w2[:2], *topk), (up, down), **options)


@slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", ["add_lora", "fused_experts"])
def test_the_conformance_checks_on_a_gpus_tiles(op, dtype):
    with runtime.using(replace(runtime.make_runtime(torch.device(DEVICE)), tiles=TilePolicy())):
        check_op(op, torch.device(DEVICE), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 8, 32])
def test_a_chain_of_matmuls_that_run_beside_their_shrinks(rows):
    """In a graph nothing holds a kernel back, so one that reads too early changes bits."""
    size, start = 4096, randn(rows, 4096)
    up, down = weights(2 * size, size), weights(size, size)
    gated, whole = (make_adapters(start, widths, size) for widths in ([size, size], [size]))
    norm = {"norm_weight": torch.ones_like(start[0]), "activation": "silu"}

    def chain(between):
        residual = start.clone()
        for _ in range(40):
            x = ops.lora_linear(residual, up, gated, **norm)
            between()
            ops.lora_linear(x, down, whole, add_to=residual)
            between()
        return residual

    chosen = runtime.runtime_for("x", start)
    with runtime.using(replace(chosen, limits=replace(chosen.limits, dependent_launch=False))):
        expected = chain(torch.cuda.synchronize)
    chain(lambda: None)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = chain(lambda: None)
    for _ in range(200):
        graph.replay()
        assert torch.equal(out, expected)
