"""A block of our KV cache has the bytes that stock vLLM's has, so that connectors can swap them."""

from types import SimpleNamespace

import pytest
import torch

from tests.support import DEVICE  # isort: skip

from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

from tests.e2e.fleet import needs_vllm_0_36
from vllm_plugin.attention.layer import PagedAttentionImpl

HEADS, HEAD_SIZE, BLOCK_SIZE = 2, 32, 16


@needs_vllm_0_36
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)], ids=["LBHNC", "LBNHC"])
def test_a_write_leaves_the_bytes_of_vllms_own_backend(order, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))  # for vLLM's tile
    key, value = torch.randn(2, 5, HEADS, HEAD_SIZE, dtype=torch.float16, device=DEVICE)
    slots, one = torch.tensor([17, 18, 47, 0, -1], device=DEVICE), torch.ones((), device=DEVICE)
    layer = SimpleNamespace(
        _k_scale=one, _v_scale=one, _k_scale_float=1.0, _v_scale_float=1.0,
        kv_sharing_target_layer_name=None,
    )  # fmt: skip
    stock = SimpleNamespace(
        attn_type="decoder", head_size=HEAD_SIZE, kv_cache_dtype="auto",
        _is_per_token_head_quant=False, _set_kv_ptr_range=False,
    )  # fmt: skip
    shape = [(3, HEADS, BLOCK_SIZE, 2 * HEAD_SIZE)[axis] for axis in order]
    ours, theirs = key.new_zeros((2, *shape))
    backend = PagedAttentionImpl(HEADS, HEAD_SIZE, 1.0)
    backend.do_kv_cache_update(layer, key, value, ours.permute(order), slots)
    TritonAttentionImpl.do_kv_cache_update(stock, layer, key, value, theirs.permute(order), slots)
    assert theirs.count_nonzero() == 2 * key[:4].count_nonzero()
    assert torch.equal(ours, theirs)
