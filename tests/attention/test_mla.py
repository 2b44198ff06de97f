from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.attention.test_backend import SCALES, host_metadata
from tests.ops.test_fused_quant import assert_rounded_to_fp8
from tests.ops.test_quantised import OWN, needs_fp8
from tests.support import DEVICE
from vllm_plugin.attention.mla import layer
from vllm_plugin.attention.mla.chunks import divide_into_chunks
from vllm_plugin.attention.mla.metadata import MLAMetadataBuilder
from vllm_plugin.ops import reference, runtime
from vllm_plugin.ops.attention.samples import assert_attention_close, make_paged_batch

HEADS, RANK, NOPE, ROPE, VALUE = 3, 64, 32, 16, 48


@given(st.lists(st.integers(1, 40), min_size=1, max_size=9), st.integers(1, 20))
def test_chunks_fit_and_hold_each_block_once(blocks, capacity):
    held = []
    for ranges, causal in divide_into_chunks(2, blocks, capacity):
        assert sum(each.blocks for each in ranges) <= capacity
        assert [p.request - ranges[0].request for p in ranges] == list(range(len(ranges)))
        for request, first, count in ranges:
            assert causal == (first + count == blocks[request - 2])
            held += [(request, block) for block in range(first, first + count)]
    assert sorted(held) == [(r, b) for r, count in enumerate(blocks, 2) for b in range(count)]


def make_layer(value=VALUE, dtype=torch.float32):
    """Make an MLA layer whose buffer for expanded latents holds 11 blocks."""
    config = SimpleNamespace(
        model_config=SimpleNamespace(dtype=dtype),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=512, max_num_seqs=8),
        cache_config=SimpleNamespace(block_size=16, enable_prefix_caching=True),
        num_speculative_tokens=0,
    )
    with (
        mock.patch.object(layer, "get_current_vllm_config", return_value=config),
        mock.patch.object(layer, "MLACommonMetadataBuilder") as vllm_builder,
    ):
        vllm_builder.determine_chunked_prefill_workspace_size.return_value = 0
        impl = layer.MLAImpl(
            HEADS, RANK + ROPE, 0.15, kv_cache_dtype="auto", kv_lora_rank=RANK,
            qk_nope_head_dim=NOPE, qk_rope_head_dim=ROPE, v_head_dim=value,
        )  # fmt: skip
    impl.max_expanded_tokens = 11 * 16
    weight = torch.randn(HEADS, NOPE + value, RANK, dtype=dtype, device=DEVICE) * RANK**-0.5
    module = SimpleNamespace(
        impl=impl,
        kv_b_proj=lambda x: x @ weight.flatten(0, 1).T,
        W_UK_T=weight[:, :NOPE],
        W_UV=weight[:, NOPE:].mT,
        **SCALES,
    )
    config.compilation_config = SimpleNamespace(static_forward_context={"layer": module})
    spec = SimpleNamespace(block_size=16)
    return module, weight, MLAMetadataBuilder(spec, ["layer"], config, torch.device(DEVICE))


def test_warm_up_projects_each_bucket_with_a_chunks_strides():
    module, _, _ = make_layer()
    module.kv_b_proj = mock.Mock()
    module.impl.warm_up(module)
    inputs = [call.args[0] for call in module.kv_b_proj.call_args_list]
    assert [len(x) for x in inputs] == [16, 32, 64, 128, 256, 384, 512, 640, 768, 896, 1024, 2048]
    assert {(x.shape[1], x.stride(0)) for x in inputs} == {(RANK, RANK + ROPE)}


every_path = pytest.mark.parametrize(
    ("requests", "chunks"),
    [
        pytest.param([(1, 40), (3, 300), (20, 20)], 0, id="absorbed"),
        pytest.param([(1, 500), (2, 9), (70, 70), (66, 90)], 1, id="both"),
        pytest.param([(1, 33), (70, 600), (100, 120), (90, 200)], 7, id="chunked context"),
        pytest.param([(80, 80), (1, 208), (1, 5)], 4, id="longest first"),
    ],
)


def make_step(builder, requests, chunks, dtype=torch.float32):
    sizes = {"heads": HEADS, "kv_heads": 1, "head_size": RANK + ROPE, "dtype": dtype}
    batch = make_paged_batch(requests, device=DEVICE, padding_tokens=3, **sizes)
    metadata = builder.build(0, host_metadata(batch, DEVICE))
    assert len(metadata.expanded_chunks) == chunks
    return batch, batch.q[..., : NOPE + ROPE], batch.k_cache[:, :, 0], metadata


@pytest.mark.parametrize(
    ("graph_tokens", "heads", "chunks"), [(99, 3, 0), (64, 3, 1), (99, 20_000, 1)]
)
def test_a_prompt_is_absorbed_if_its_step_then_fits_a_graph_at_little_cost(
    graph_tokens, heads, chunks
):
    _, _, builder = make_layer()
    builder.graph_tokens, builder._heads = graph_tokens, heads
    *_, metadata = make_step(builder, [(1, 500), (70, 70)], chunks)
    assert metadata.fits_a_graph == (not chunks)


@needs_fp8
@every_path
def test_every_path_quantises_its_output(requests, chunks):
    torch.manual_seed(0)
    module, _, builder = make_layer(128, torch.bfloat16)
    _, q, cache, metadata = make_step(builder, requests, chunks, torch.bfloat16)
    out = torch.full((len(q), HEADS, 128), torch.nan, dtype=q.dtype, device=DEVICE)
    codes, scales = out.to(torch.float8_e4m3fn), out[..., 0].float()
    module.impl.attend_over(cache, metadata, module, q, out)
    with runtime.using(replace(OWN, limits=replace(OWN.limits, fp8=True))):
        module.impl.attend_over(cache, metadata, module, q, codes, scales)
    assert_rounded_to_fp8(codes.flatten(1), scales, out.flatten(1), slack=2**-8)


@every_path
@pytest.mark.parametrize("fp8", [False, True])
def test_every_path_equals_attention_over_expanded_keys(requests, chunks, fp8):
    torch.manual_seed(0)
    module, weight, builder = make_layer()
    batch, q, cache, metadata = make_step(builder, requests, chunks)
    out = torch.full((len(q), HEADS, VALUE), torch.nan, device=DEVICE)
    stored = cache
    if fp8:
        stored = (cache / 0.5).to(torch.float8_e4m3fn)
        stored, cache = stored.view(torch.uint8), stored.float() * 0.5
    module.impl.attend_over(stored, metadata, module, q, out)

    expanded = torch.einsum("btr,hdr->bthd", cache[..., :RANK].double(), weight.double())
    k_rope = cache[:, :, None, RANK:].expand(-1, -1, HEADS, -1)
    k, v = torch.cat([expanded[..., :NOPE], k_rope], 3), expanded[..., NOPE:]
    assert_attention_close(out, reference.paged_attention(q, k, v, *batch.tensors[3:], scale=0.15))
