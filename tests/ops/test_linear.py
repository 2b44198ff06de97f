from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.helpers import DTYPES, far_apart, randn
from tests.support import DEVICE
from vllm_plugin import ops
from vllm_plugin.ops import reference, runtime
from vllm_plugin.ops.samples import assert_matmul_close
from vllm_plugin.ops.tiles import ProductTile, TilePolicy

GEMV = ProductTile(1, 8, 128, warps=2)
SMALL_M = ProductTile(8, 64, 64, warps=4, stages=3, prefetch=64)
K_SLICES = ProductTile(8, 16, 128, warps=4, stages=3, lanes=4, prefetch=1024)
SPLIT_K = replace(SMALL_M, splits=3, fused_norm=False, prefetch=1024)
KERNELS = [(GEMV, 1), (SMALL_M, 5), (SMALL_M, 64), (K_SLICES, 13), (SPLIT_K, 20)]
each_kernel = pytest.mark.parametrize(("tile", "rows"), KERNELS)


def with_tile(tile):
    class Fixed(TilePolicy):
        def product(self, shape, rows, limits):
            return tile and replace(tile, rows=rows)

    return runtime.using(replace(runtime.make_runtime(torch.device(DEVICE)), tiles=Fixed()))


def weights(n, k, dtype=torch.bfloat16):
    return randn(n, k, dtype=dtype) * k**-0.5


def check(tile, x, weight, settled_weight=False, **options):
    expected = reference.linear(x, weight, **options)  # also what settles the weight
    with with_tile(tile):
        out = ops.linear(x, weight, settled_weight=settled_weight, **options)
    assert out.dtype == x.dtype
    assert_matmul_close(out, expected, gated="activation" in options)
    return out


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tile", "rows"), [*KERNELS, (None, 5), (SMALL_M, 65)])
def test_a_decoder_layers_matmuls(tile, rows, dtype):
    x, weight = 3 * randn(rows, 256, dtype=dtype), weights(192, 256, dtype)
    norm = {"norm_weight": randn(256, dtype=dtype), "eps": 0.5}
    check(tile, x, weight, True, bias=randn(192, dtype=dtype), **norm)
    check(tile, x, weight, True, activation="silu", **norm)
    residual = randn(rows, 192, dtype=dtype)
    assert check(tile, x, weight, True, add_to=residual) is residual


@settings(max_examples=16)
@given(
    st.sampled_from([*KERNELS, (replace(K_SLICES, fused_norm=False), 3), (None, 2)]),
    st.sampled_from([(100, 72), (134, 333)]),
    st.sampled_from(["silu", "gelu", "gelu_tanh"]),
)
def test_sizes_that_fill_no_tile_with_everything_fused(kernel, sizes, activation):
    (tile, rows), (n, k) = kernel, sizes
    check(
        tile,
        randn(rows, k),
        weights(2 * n, k),
        bias=randn(2 * n),
        norm_weight=randn(k) / 4,
        norm_offset=1.0,
        activation=activation,
        add_to=randn(rows, n),
    )


@each_kernel
def test_views_among_nan_whose_neighbours_stay_untouched(tile, rows):
    def among_nan(values):
        whole = values.new_full((len(values) + 2, values.shape[1] + 24), torch.nan)
        return whole, whole[1:-1, 8:-16].copy_(values)

    x, weight = among_nan(randn(rows, 200))[1], among_nan(weights(72, 200))[1]
    whole, residual = among_nan(randn(rows, 72))
    check(tile, x, weight, add_to=residual, norm_weight=among_nan(randn(1, 200))[1][0])
    assert whole.isnan().sum() == whole.numel() - residual.numel()


@each_kernel
def test_fp16_values_that_overflow_when_squared_or_scaled(tile, rows):
    x = (40_000 + 1000 * randn(rows, 128).float()).half()
    check(tile, x, weights(64, 128, torch.float16), norm_weight=torch.full_like(x[0], 4))


@pytest.mark.parametrize(("tile", "rows"), [(GEMV, 1), (SMALL_M, 3)])
def test_offsets_that_pass_32_bits(tile, rows):
    check(tile, randn(rows, 128), far_apart(32, 128))
    if rows > 1:
        check(tile, far_apart(rows, 128), weights(32, 128), add_to=far_apart(rows, 32))


@pytest.mark.parametrize("tile", [SMALL_M, K_SLICES])
def test_a_row_is_the_same_beside_nan_and_a_row_of_zeros_stays_zero(tile):
    x, weight, norm_weight = randn(6, 128), weights(64, 128), randn(128)
    with with_tile(tile):
        before = ops.linear(x, weight, norm_weight=norm_weight)
        x[1:5], x[5] = torch.nan, 0
        after = ops.linear(x, weight, norm_weight=norm_weight)
    assert torch.equal(after[0], before[0])
    assert not after[5].any()


@pytest.mark.gpu
@each_kernel
def test_a_captured_chain_waits_for_each_link(tile, rows):
    """Each matmul reads what the one before it is still writing when it is launched."""
    chain, start = [weights(2048, 2048) for _ in range(12)], randn(rows, 2048)

    def run(after_each):
        x, residual = start, start.clone()
        for weight in chain:
            x = ops.linear(residual, weight, norm_weight=start[0], settled_weight=True)
            after_each()
            ops.linear(x, weight, add_to=residual, settled_weight=True)
            after_each()
        return residual

    with with_tile(tile):
        expected = run(torch.cuda.synchronize)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = run(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(out, expected)


def test_no_rows():
    assert ops.linear(randn(0, 64), randn(32, 64), activation="silu").shape == (0, 16)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"weight": (8, 32)}, "weight"),
        ({"weight": (7, 64), "activation": "silu"}, "weight"),
        ({"bias": (4,)}, "bias"),
        ({"norm_weight": (8,)}, "norm_weight"),
        ({"add_to": (2, 8), "activation": "silu"}, "add_to"),
        ({"activation": "relu"}, "activation"),
    ],
)
def test_a_wrong_argument_is_named(options, name):
    given = {"weight": (8, 64), **options}
    given = {key: randn(*v) if isinstance(v, tuple) else v for key, v in given.items()}
    with pytest.raises(ValueError, match=f"^{name} must"):
        ops.linear(randn(2, 64), **given)
