from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.helpers import DTYPES, batch_of, check_attention, randn
from tests.support import DEVICE, ON_GPU

MIXED = [(1, 150), (37, 37), (1, 17), (3, 90), (20, 200)]

pytestmark = pytest.mark.usefixtures("either_tiles")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "requests",
    [
        pytest.param([(1, 1), (1, 16), (1, 17), (1, 300)], id="decode"),
        pytest.param([(4, 4), (4, 130), (4, 257)], id="drafts"),
        pytest.param([(70, 70), (70, 70)], id="prefill"),
        pytest.param([(24, 400)], id="chunk"),
        pytest.param(MIXED, id="mixed"),
    ],
)
def test_every_kind_of_batch_equals_the_reference(requests, dtype):
    check_attention(batch_of(requests, dtype=dtype))


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (40, 8), (7, 1), (71, 1)])
def test_any_ratio_of_query_to_kv_heads(heads, kv_heads):
    check_attention(batch_of([(1, 140), (9, 70), (2, 2)], heads=heads, kv_heads=kv_heads))


@pytest.mark.parametrize(
    ("head_size", "value_size"),
    [(32, 32), (40, 40), (72, 72), (80, 80), (96, 96), (128, 128), (192, 128), (64, 160),
     (256, 256), (512, 512)],
)  # fmt: skip
def test_head_sizes(head_size, value_size):
    check_attention(batch_of(MIXED, head_size=head_size, value_size=value_size))


def among_nan(tensor, gap):
    """Copy a tensor into a view with `gap` channels of NaN after each head, and return both."""
    memory = tensor.new_full((*tensor.shape[:-1], tensor.shape[-1] + gap), torch.nan)
    return memory[..., :-gap].copy_(tensor), memory[..., -gap:]


@pytest.mark.parametrize(
    ("size", "gap"), [(40, 16), (72, 16), (72, 8), (72, 3), (80, 16), (96, 32)]
)
def test_channels_past_a_head_are_neither_read_nor_written(size, gap):
    """With 72 channels, the gaps give strides that are multiples of 8, of 16 and of neither."""
    batch = batch_of([(1, 40), (140, 200)], head_size=size, padding_tokens=3)
    views = {name: among_nan(getattr(batch, name), gap)[0] for name in ("q", "k_cache", "v_cache")}
    out, beside = among_nan(torch.full_like(batch.q, torch.nan), gap)
    check_attention(replace(batch, **views), out=out)
    assert beside.isnan().all()


@pytest.mark.parametrize("block_size", [32, 48, 544])
def test_block_sizes(block_size):
    check_attention(batch_of([(1, 1100), (30, 600)], block_size=block_size))


@pytest.mark.parametrize("window", [None, 100])
def test_heads_of_72_in_blocks_of_several_steps(window):
    batch = batch_of([(1, 300), (140, 530)], head_size=72, block_size=256)
    check_attention(batch, window=window)


@pytest.mark.parametrize("window", [1, 16, 33, 100])
def test_sliding_window(window):
    check_attention(batch_of([*MIXED, (150, 170)]), window=window)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("feature", ["softcap", "sinks", "alibi_slopes", "all"])
def test_features_of_the_logits(feature, dtype):
    options = {
        "softcap": 1.5,
        "sinks": 2 + randn(4, dtype=dtype),
        "alibi_slopes": 2.0 ** -torch.arange(2, 6, device=DEVICE),
        "window": 70,
    }
    chosen = options if feature == "all" else {feature: options[feature]}
    check_attention(batch_of(MIXED, dtype=dtype), **chosen)


LONGEST = 3000 if ON_GPU else 200
REQUESTS = st.tuples(
    st.one_of(st.integers(0, 4), st.integers(5, LONGEST // 4)), st.integers(0, LONGEST)
).map(lambda pair: (pair[0], sum(pair)))


@pytest.mark.parametrize("window", [None, 50])
@settings(max_examples=60 if ON_GPU else 12)
@given(st.lists(REQUESTS, min_size=1, max_size=40 if ON_GPU else 5), st.integers(0, 20))
def test_ragged_batches(window, requests, padding):
    torch.manual_seed(0)
    check_attention(batch_of(requests, heads=6, padding_tokens=padding), window=window)


@pytest.mark.gpu
@pytest.mark.parametrize(("head_size", "heads"), [(64, 32), (128, 32), (256, 16)])
@pytest.mark.parametrize(
    "requests",
    [
        pytest.param([(1, 256)] * 63 + [(1, 65_536)], id="one long"),
        pytest.param([(1, 30 + 7 * n) for n in range(600)], id="many"),
        pytest.param([(1, 2048)] * 8 + [(1000, 3000), (40, 20_000)], id="mixed"),
    ],
)
def test_real_sizes(requests, head_size, heads):
    check_attention(batch_of(requests, heads=heads, kv_heads=8, head_size=head_size))
