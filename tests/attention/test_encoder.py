from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from tests.attention.test_backend import SCALES, host_metadata
from tests.support import DEVICE
from vllm_plugin.attention.encoder import EncoderAttentionImpl, EncoderMetadataBuilder
from vllm_plugin.errors import UnsupportedError
from vllm_plugin.ops.attention.samples import make_paged_batch


@pytest.mark.parametrize("known_padding", [0, 5])
def test_each_request_sees_all_of_itself_and_padding_comes_out_as_zeros(known_padding):
    lengths = [17, 1, 16, 45]
    batch = make_paged_batch([(n, n) for n in lengths], device=DEVICE, padding_tokens=known_padding)
    impl = EncoderAttentionImpl(4, 32, 32**-0.5, attn_type="encoder_only")
    layer = SimpleNamespace(impl=impl, head_size_v=32, dtype=torch.float32, **SCALES)
    config = SimpleNamespace(
        compilation_config=SimpleNamespace(static_forward_context={"layer": layer}),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=128, max_num_seqs=8),
        cache_config=SimpleNamespace(enable_prefix_caching=False),
        num_speculative_tokens=0,
    )
    builder = EncoderMetadataBuilder(SimpleNamespace(), ["layer"], config, torch.device(DEVICE))
    metadata = builder.build(0, host_metadata(batch, DEVICE))
    qkv = torch.randn(3, 84, 4, 32, device=DEVICE)
    qkv[:, 79:] = torch.nan
    out = impl.forward(layer, *qkv, None, metadata, torch.full_like(qkv[0], torch.nan))

    requests = qkv[:, :79].double().transpose(1, 2).split(lengths, 2)
    expected = torch.cat([F.scaled_dot_product_attention(*each) for each in requests], 1)
    torch.testing.assert_close(out[:79], expected.transpose(0, 1).float())
    assert not out[79:].any()


def test_a_window_is_refused():
    with pytest.raises(UnsupportedError, match="sliding window or ALiBi in non-causal"):
        EncoderAttentionImpl(4, 32, 1.0, sliding_window=8, attn_type="encoder_only")
