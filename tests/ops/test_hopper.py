"""The Gluon kernel. On Hopper, the rest of the attention suite runs it too."""

import json
from dataclasses import replace

import pytest
import torch

from tests.ops.helpers import (
    assert_replays_give_the_bits_of_one_kernel_at_a_time,
    batch_of,
    check_attention,
    ints,
    randn,
)
from tests.ops.test_mla import check_absorbed
from tests.support import DEVICE, ON_GPU, run_python
from vllm_plugin import ops
from vllm_plugin.ops import reference
from vllm_plugin.ops.attention import paged
from vllm_plugin.ops.attention.samples import assert_attention_close

SIZES = [(64, 64), (128, 128), (192, 128), (256, 256), (512, 512)]
SIZES += [(size, size) for size in (40, 72, 80, 88, 96, 104)]
on_hopper = pytest.mark.skipif(
    not ON_GPU or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)


@pytest.fixture
def gluon_alone(monkeypatch):
    monkeypatch.delattr(paged, "attention_kernel")


@on_hopper
@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("features", [False, True])
def test_persistent_programs_take_many_work_tiles_at_each_head_size(gluon_alone, sizes, features):
    layer = {"heads": 24, "kv_heads": 8, "head_size": sizes[0], "value_size": sizes[1]}
    batch = batch_of([(700, 700), (700, 5000), (700, 829)], **layer)
    options = {"window": 333, "softcap": 2.5, "sinks": 2 + randn(24)} if features else {}
    check_attention(batch, **options)


@on_hopper
@pytest.mark.parametrize("block_size", [128, 384])
@pytest.mark.parametrize("head_size", [128, 192])
def test_tma_copies_from_large_blocks_in_either_layout(gluon_alone, head_size, block_size):
    layer = {"heads": 8, "kv_heads": 4, "head_size": head_size, "value_size": 128}
    batch = batch_of([(300, 300), (300, 2500), (300, 1024)], block_size=block_size, **layer)
    check_attention(batch)
    k, v = (each.transpose(1, 2).contiguous().transpose(1, 2) for each in batch.tensors[1:3])
    check_attention(replace(batch, k_cache=k, v_cache=v), window=700)


@on_hopper
def test_a_cache_of_no_blocks_needs_no_descriptor(gluon_alone):
    batch = batch_of([(300, 0)], head_size=128, block_size=128)
    empty = replace(batch, k_cache=batch.k_cache[:0], v_cache=batch.v_cache[:0])
    assert not ops.paged_attention(*empty.tensors, **empty.bounds, scale=0.1).any()


@on_hopper
def test_a_prompt_beside_decodes_gives_the_same_bits_in_every_replay():
    """Both passes split, so all four kernels overlap, and a layer reads the last one's result."""
    requests = [(1, 300 + 97 * n) for n in range(40)] + [(1, 20_000), (40, 9000), (30, 30)]
    batch = batch_of(requests, heads=32, kv_heads=8, head_size=128)
    plan, gain = batch.plan(), torch.ones_like(batch.q[0, 0])
    assert all(pass_.buffers.merges[0, 0] > 0 for pass_ in plan.passes)
    check_attention(batch, plan=plan)

    def layers(between):
        q, options = batch.q, {**batch.bounds, "scale": batch.scale, "plan": plan}
        for _ in range(4):
            out = ops.paged_attention(q, *batch.tensors[1:], **options)
            between()
            q = ops.rms_norm(out, gain, 1e-6)
            between()
        return q

    assert_replays_give_the_bits_of_one_kernel_at_a_time(layers)


@on_hopper
def test_persistent_programs_take_many_mla_work_tiles(gluon_alone):
    check_absorbed([(1, 1 + 13 * n) for n in range(150)], 128, 512, 64)


@on_hopper
def test_two_calls_are_merged_by_their_lse(gluon_alone):
    batch = batch_of([(300, 9000)], heads=16, kv_heads=16, head_size=192, value_size=128)
    q, k, v, table, starts, seq_lens = batch.tensors
    log_sums = torch.full(q.shape[:2], -torch.inf, device=DEVICE)
    options = {**batch.bounds, "scale": 0.1, "log_sums": log_sums, "out": q.new_empty(300, 16, 128)}
    ops.paged_attention(q, k, v, table, starts, ints([160]), causal=False, **options)
    out = ops.paged_attention(q, k, v, table[:, 10:], starts, seq_lens - 160, **options)
    assert_attention_close(out, reference.paged_attention(*batch.tensors, scale=0.1))


@on_hopper
@pytest.mark.parametrize("head_size", [128, 512, "latent"])
def test_a_thousand_graph_replays_under_load_give_the_same_bits(gluon_alone, head_size):
    if head_size == "latent":
        batch = batch_of([(1, 9 * n + 1) for n in range(150)], heads=128, kv_heads=1, head_size=576)
        (q, q_rest), (k, k_rest) = (each.split([512, 64], -1) for each in batch.tensors[:2])
        tensors, rope = (q, k, None), {"q_rest": q_rest, "k_rest": k_rest}
    else:
        batch = batch_of([(600, 600), (600, 3000)], heads=24, kv_heads=8, head_size=head_size)
        tensors, rope = batch.tensors[:3], {}

    def attend():
        return ops.paged_attention(*tensors, *batch.tensors[3:], **batch.bounds, scale=0.1, **rope)

    first, differences = attend(), torch.zeros((), device=DEVICE)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend()
    load, side_stream = torch.zeros(1 << 26, device=DEVICE), torch.cuda.Stream()
    for _ in range(1000):
        with torch.cuda.stream(side_stream):
            load += 1
        out.fill_(torch.nan)
        graph.replay()
        differences += (out != first).any()
    assert differences == 0


@pytest.mark.slow
def test_heads_of_512_compile_without_spills_and_leave_whole_rows_to_the_portable_kernel():
    plain, lse, quantised = json.loads(run_python("-m", "tests.ops.offline_wide_heads").stdout)
    assert plain == {"hopper_attention_kernel": 0}
    assert list(lse) == list(quantised) == ["attention_kernel"]


@pytest.fixture(scope="module")
def narrow_heads():
    return json.loads(run_python("-m", "tests.ops.offline_narrow_heads").stdout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "value_tiles"), [(40, [64]), (72, [16, 64]), (80, [16, 64]), (96, [32, 64])]
)
def test_narrow_heads_compile_to_narrow_matmuls_and_wide_copies(narrow_heads, size, value_tiles):
    assert narrow_heads[str(size)] == {
        "name": "hopper_attention_kernel",
        "wgmma N": [*value_tiles, 128],  # QK's is its 128 keys.
        "copied bytes": [16],
        "moves single channels": False,
        "spilled": 0,
        "races": [],
    }


@pytest.mark.slow
@pytest.mark.parametrize("option", ["log_sums", "out_scales"])
def test_heads_in_two_tiles_leave_whole_rows_to_the_portable_kernel(narrow_heads, option):
    assert narrow_heads[option]["name"] == "attention_kernel"
    assert narrow_heads[option]["moves single channels"] is False
