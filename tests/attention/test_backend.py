from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.selector import AttentionSelectorConfig

from tests.support import DEVICE
from vllm_plugin.attention.backend import PagedAttentionBackend
from vllm_plugin.compat.batch import describe_batch
from vllm_plugin.errors import UnsupportedError
from vllm_plugin.ops import reference
from vllm_plugin.ops.attention.samples import assert_attention_close, make_paged_batch

Impl, Builder = PagedAttentionBackend.get_impl_cls(), PagedAttentionBackend.get_builder_cls()
SCALES = {"_k_scale_float": 0.5, "_v_scale_float": 0.06}  # Only an FP8 cache uses them.


def host_metadata(batch, device):
    """Make vLLM's metadata, with CPU lengths that are upper bounds, as under async drafting."""
    tokens = int(batch.query_start_loc[-1])
    return CommonAttentionMetadata(
        query_start_loc=batch.query_start_loc.to(device),
        query_start_loc_cpu=batch.query_start_loc.cpu(),
        seq_lens=batch.seq_lens.to(device),
        seq_lens_cpu_upper_bound=batch.seq_lens.cpu() + 3,
        num_reqs=len(batch.seq_lens),
        num_actual_tokens=tokens,
        max_query_len=batch.bounds["max_query_len"],
        max_seq_len=batch.bounds["max_seq_len"] + 3,
        block_table_tensor=batch.block_table.to(device),
        slot_mapping=torch.full((len(batch.q),), -1, device=device),
    )


def test_the_adapter_leaves_lengths_on_their_device_and_reads_none():
    """A meta tensor has no values: reading one, or copying it to the host, raises."""
    batch = make_paged_batch([(1, 40), (9, 20)], device="cpu", padding_tokens=6)
    described = describe_batch(host_metadata(batch, "meta"))
    tensors = described.query_start_loc, described.seq_lens, described.block_table
    assert [tensor.device.type for tensor in tensors] == ["meta"] * 3
    assert (described.num_tokens, described.max_query_len, described.max_seq_len) == (16, 9, 43)


@pytest.mark.parametrize("drafted", [0, 20])
def test_layers_follow_the_devices_lengths_and_each_its_own_features(drafted):
    """A drafter lengthens the requests on the device after the metadata is built."""
    batch = make_paged_batch([(1, 40), (9, 30)], device=DEVICE, value_size=32, padding_tokens=2)
    sinks = torch.randn(4, device=DEVICE)
    slopes = torch.tensor([0.5, 0.25, 0.125, 0.0625], device=DEVICE)
    cases = {
        "plain": ({"logits_soft_cap": 0}, {}),
        "window": ({"sliding_window": 7, "sinks": sinks}, {"window": 7, "sinks": sinks}),
        "alibi": ({"alibi_slopes": slopes.tolist()}, {"alibi_slopes": slopes}),
    }
    layers = {
        name: SimpleNamespace(
            impl=Impl(4, 64, 0.2, 2, **given), head_size_v=32, dtype=batch.q.dtype, **SCALES
        )
        for name, (given, _) in cases.items()
    }
    config = SimpleNamespace(
        compilation_config=SimpleNamespace(static_forward_context=layers),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=16, max_num_seqs=2),
        cache_config=SimpleNamespace(enable_prefix_caching=False),
        num_speculative_tokens=0,
    )
    builder = Builder(None, list(layers), config, torch.device(DEVICE))
    batch.seq_lens.sub_(drafted)
    metadata = builder.build(0, host_metadata(batch, DEVICE))
    if drafted:
        batch.seq_lens.add_(drafted)
        builder.update_draft_decode_metadata(metadata)
    assert len(metadata.plans) == 2

    cache = torch.cat([batch.k_cache, batch.v_cache], dim=3).transpose(1, 2)
    for name, layer in layers.items():
        out = torch.full_like(batch.q[..., :32], torch.nan)
        layer.impl.forward(layer, batch.q, None, None, cache, metadata, out)
        expected = reference.paged_attention(*batch.tensors, scale=0.2, **cases[name][1])
        assert_attention_close(out, expected)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"use_mla": True}, "MLA not supported"),
        ({"use_sparse": True}, "sparse not supported"),
        ({"attn_type": "encoder_only"}, "encoder_only not supported"),
        ({"use_non_causal": True}, "non-causal attention not supported"),
        ({"head_size": 576}, "576 wide; serve one of at most 512"),
    ],
)
def test_a_kind_of_attention_that_is_not_built_is_refused(asked, message):
    layer = AttentionSelectorConfig(80, torch.float32, "auto", 48, has_sink=True)
    PagedAttentionBackend.refuse_unsupported(layer)
    with pytest.raises(UnsupportedError, match=f"{message}.*VLLM_TRITON_TARGET=off"):
        PagedAttentionBackend.refuse_unsupported(layer._replace(**asked))


def test_an_unknown_feature_of_a_layer_is_refused_by_name():
    with pytest.raises(UnsupportedError, match="attention feature blocksparse_params"):
        Impl(4, 64, 0.2, blocksparse_params={"local_blocks": 2})


def test_a_batch_of_mixed_causality_is_refused():
    metadata = host_metadata(make_paged_batch([(2, 2)], device="cpu"), "cpu")
    with pytest.raises(UnsupportedError, match="non-causal"):
        describe_batch(replace(metadata, causal=torch.tensor([True])))
