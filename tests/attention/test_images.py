"""Bidirectional attention within images, against float64 attention under the whole mask."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.attention.test_backend import SCALES, host_metadata
from tests.support import DEVICE
from vllm_plugin.attention import images
from vllm_plugin.ops.attention.samples import assert_attention_close, make_paged_batch
from vllm_plugin.ops.shapes import FP8

REQUESTS = [(1, 50), (60, 60), (25, 70)]  # new tokens, and all
# Cached ones, two that touch, one of a single token, one cut by a prefix hit, and one to come.
IMAGES = {0: [(3, 20)], 1: [(0, 17), (18, 52), (55, 55)], 2: [(2, 9), (40, 61), (70, 90)]}
SCALE, CAP = 0.2, 3.0


def slots_of(batch, request):
    size = batch.k_cache.shape[1]
    position = torch.arange(REQUESTS[request][1], device=DEVICE)
    return batch.block_table[request, position // size].long() * size + position % size


def expected(batch, window):
    parts = []
    for request, (new, length) in enumerate(REQUESTS):
        slots, start = slots_of(batch, request), int(batch.query_start_loc[request])
        k, v = (
            cache.double().flatten(0, 1)[slots].repeat_interleave(2, 1)
            * (scale if cache.itemsize == 1 else 1)
            for cache, scale in zip((batch.k_cache, batch.v_cache), SCALES.values(), strict=True)
        )
        position = torch.arange(length, device=DEVICE)
        distance = position[:, None] - position
        visible = distance >= 0
        for first, last in IMAGES[request]:
            visible[first : last + 1, first : last + 1] = True
        visible &= distance < (window or length)
        scores = SCALE * torch.einsum("qhd,khd->hqk", batch.q[start : start + new].double(), k)
        scores = (CAP * (scores / CAP).tanh()).masked_fill(~visible[-new:], -torch.inf)
        parts.append(torch.einsum("hqk,khd->qhd", scores.softmax(2), v))
    return torch.cat(parts)


def attend(monkeypatch, batch, window, spans=IMAGES, warming_up=False):
    config = SimpleNamespace(
        model_config=SimpleNamespace(hf_text_config=None),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=96, max_num_seqs=3),
        cache_config=SimpleNamespace(enable_prefix_caching=False),
        num_speculative_tokens=0,
    )
    monkeypatch.setattr(images, "get_current_vllm_config", lambda: config)
    impl = images.ImageAttentionImpl(4, 64, SCALE, 2, sliding_window=window, logits_soft_cap=CAP)
    layer = SimpleNamespace(impl=impl, head_size_v=64, dtype=batch.q.dtype, **SCALES)
    config.compilation_config = SimpleNamespace(static_forward_context={"layer": layer})
    builder = images.ImageMetadataBuilder(None, ["layer"], config, torch.device(DEVICE))
    builder.warming_up = warming_up
    slots = [slots_of(batch, request)[-new:] for request, (new, _) in enumerate(REQUESTS)]
    common = replace(
        host_metadata(batch, DEVICE),
        seq_lens_cpu_upper_bound=batch.seq_lens.cpu(),
        slot_mapping=torch.cat(slots),
        mm_req_doc_ranges=spans,
    )
    stored = torch.uint8 if batch.k_cache.itemsize == 1 else batch.q.dtype
    cache = torch.cat([batch.k_cache.view(stored), batch.v_cache.view(stored)], 3).transpose(1, 2)
    out = torch.full_like(batch.q, torch.nan)
    return impl.forward(layer, batch.q, None, None, cache, builder.build(0, common), out)


@pytest.mark.parametrize(("window", "fp8"), [(None, False), (12, False), (None, True)])
def test_a_token_also_sees_the_rest_of_its_image(monkeypatch, window, fp8):
    batch = make_paged_batch(REQUESTS, device=DEVICE)
    if fp8:
        batch = replace(batch, k_cache=batch.k_cache.to(FP8), v_cache=batch.v_cache.to(FP8))
    assert_attention_close(attend(monkeypatch, batch, window), expected(batch, window))


def test_a_warm_up_takes_both_paths_without_an_image(monkeypatch):
    calls, attention = [], images.ops.paged_attention

    def record(*args, **options):
        calls.append(options["log_sums"] is not None)
        return attention(*args, **options)

    monkeypatch.setattr(images.ops, "paged_attention", record)
    attend(monkeypatch, make_paged_batch(REQUESTS, device=DEVICE), 12, None, warming_up=True)
    assert calls == [False, True, True]


def test_a_chunk_that_ends_inside_an_image_is_an_error(monkeypatch):
    with pytest.raises(RuntimeError, match="inside an image"):
        attend(monkeypatch, make_paged_batch(REQUESTS, device=DEVICE), None, {1: [(50, 60)]})
