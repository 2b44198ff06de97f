"""One graph a size serves every batch. Without a GPU, a stand-in freezes what a capture would."""

from types import SimpleNamespace

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import (
    BatchDescriptor,
    ForwardContext,
    get_forward_context,
    override_forward_context,
)

from tests.attention.test_backend import SCALES, Builder, Impl, host_metadata
from tests.support import DEVICE, ON_GPU
from vllm_plugin.compat.graph_sizes import graph_sizes
from vllm_plugin.compat.runner import warm_up_one_graph_only
from vllm_plugin.ops import reference
from vllm_plugin.ops.attention.samples import assert_attention_close, make_paged_batch
from vllm_plugin.worker import mixed_graphs

TOKENS, REQUESTS, BLOCKS = 48, 6, 256
WINDOWS = {"whole": None, "window": 7}
BATCHES = [
    [(1, 40), (1, 300), (2, 9), (30, 45), (1, 17), (9, 9)],
    [(48, 700)],
    [(1, 500), (1, 480)],
    [(5, 5), (1, 600), (1, 650), (1, 520)],
]


class Frozen:
    """vLLM's wrapper of graphs, as far as `MixedGraphs` knows it."""

    def __init__(self, forward, config):
        self.forward, self.entries = forward, {}

    def __call__(self, **inputs):
        context = get_forward_context()
        if context.batch_descriptor not in self.entries:
            self.entries[context.batch_descriptor] = self.capture(context, inputs)
            return None
        return self.entries[context.batch_descriptor]()

    def capture(self, context, inputs):
        def run():
            with override_forward_context(context):
                return self.forward(**inputs)

        if not ON_GPU:
            return run
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = run()
        return lambda: graph.replay() or out


def make_runner(dtype):
    layers = {
        name: SimpleNamespace(
            impl=Impl(4, 64, 0.2, 2, sliding_window=window), head_size_v=64, dtype=dtype, **SCALES
        )
        for name, window in WINDOWS.items()
    }
    config = SimpleNamespace(
        compilation_config=SimpleNamespace(static_forward_context=layers),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=64, max_num_seqs=REQUESTS),
        cache_config=SimpleNamespace(enable_prefix_caching=True, block_size=16),
        num_speculative_tokens=0,
    )

    def model(q, cache):
        context = get_forward_context()
        assert context.cudagraph_runtime_mode == CUDAGraphMode.FULL
        outs = {name: torch.full_like(q, torch.nan) for name in layers}
        for name, layer in layers.items():
            layer.impl.forward(layer, q, None, None, cache, context.attn_metadata[name], outs[name])
        return outs, context.attn_metadata["whole"].batch.cascade

    builder = Builder(config.cache_config, list(layers), config, torch.device(DEVICE))
    table = torch.zeros((REQUESTS, 64), dtype=torch.int32, device=DEVICE)
    return SimpleNamespace(
        vllm_config=config, device=torch.device(DEVICE), model=model,
        max_num_reqs=REQUESTS, max_model_len=1024, cascade=SimpleNamespace(is_possible=True),
        attn_groups=[[SimpleNamespace(layer_names=list(layers), metadata_builders=[builder])]],
        block_tables=SimpleNamespace(input_block_tables=[table]),
    )  # fmt: skip


@pytest.mark.parametrize("shares", [False, True])
def test_a_graph_captured_on_no_batch_serves_each_batch_of_its_size(monkeypatch, shares):
    monkeypatch.setattr(mixed_graphs, "BreakableCUDAGraphWrapper", Frozen)
    runner = make_runner(torch.bfloat16)
    graphs, (table,) = mixed_graphs.MixedGraphs(runner), runner.block_tables.input_block_tables
    (builder,) = runner.attn_groups[0][0].metadata_builders
    builder.cascade_enabled, builder.is_lazy = shares, False  # as with a drafter
    q = torch.zeros((TOKENS, 4, 64), dtype=torch.bfloat16, device=DEVICE)
    cache = q.new_zeros((BLOCKS, 16, 2, 128))

    def step(metadata):
        context = ForwardContext({}, metadata, {}, batch_descriptor=BatchDescriptor(TOKENS))
        with override_forward_context(context):
            return graphs(q=q, cache=cache.transpose(1, 2))

    step(None)
    for requests in BATCHES:
        padding = TOKENS - sum(new for new, _ in requests)
        batch = make_paged_batch(requests, device=DEVICE, padding_tokens=padding)
        long_decodes = [row for row, (new, keys) in enumerate(requests) if new == 1 and keys > 400]
        for row in long_decodes:
            batch.block_table[row, :24] = batch.block_table[long_decodes[0], :24]
        q.copy_(batch.q)
        cache[: len(batch.k_cache)] = torch.cat([batch.k_cache, batch.v_cache], dim=3)
        table[: len(requests), : batch.block_table.shape[1]] = batch.block_table

        metadata = builder.build(0, host_metadata(batch, DEVICE))
        plans = [
            work.work_tiles.clone() for plan in metadata.plans.values() for work in plan.passes
        ]
        outs, shared = step(dict.fromkeys(WINDOWS, metadata))
        assert shared == metadata.batch.cascade
        for name, window in WINDOWS.items():
            expected = reference.paged_attention(*batch.tensors, scale=0.2, window=window)
            assert_attention_close(outs[name], expected)
        # A drafter goes on to use the step's own plans.
        left = [work.work_tiles for plan in metadata.plans.values() for work in plan.passes]
        assert left
        assert all(map(torch.equal, plans, left))
    assert shared == shares


def test_without_a_drafter_a_prompts_step_is_planned_only_if_it_leaves_the_graph():
    runner = make_runner(torch.bfloat16)
    mixed_graphs.MixedGraphs(runner)
    (builder,) = runner.attn_groups[0][0].metadata_builders
    decodes = make_paged_batch([(1, 30), (1, 9)], device=DEVICE)
    assert len(builder.build(0, host_metadata(decodes, DEVICE)).plans) == len(WINDOWS)

    batch = make_paged_batch([(1, 30), (20, 45)], device=DEVICE)
    metadata = builder.build(0, host_metadata(batch, DEVICE))
    assert not metadata.plans
    cache = torch.cat([batch.k_cache, batch.v_cache], dim=3).transpose(1, 2)
    for name, layer in runner.vllm_config.compilation_config.static_forward_context.items():
        out = torch.full_like(batch.q, torch.nan)
        layer.impl.forward(layer, batch.q, None, None, cache, metadata, out)
        expected = reference.paged_attention(*batch.tensors, scale=0.2, window=WINDOWS[name])
        assert_attention_close(out, expected)


@pytest.mark.parametrize(
    ("others_step", "expected"),
    [((0, 0), "plain graph"), ((0, 1), "cascading graph"), ((1, 0), "no graph")],
)
def test_an_idle_replica_replays_what_the_other_does(monkeypatch, others_step, expected):
    """The other's step is whether it fits no graph, and whether it cascades."""
    monkeypatch.setattr(
        mixed_graphs, "most_of_any_replica", lambda *own: map(max, own, others_step)
    )
    runner, size = make_runner(torch.bfloat16), BatchDescriptor(TOKENS)
    runner.model = lambda: "no graph"
    monkeypatch.setattr(mixed_graphs, "BreakableCUDAGraphWrapper", Frozen)
    graphs = mixed_graphs.MixedGraphs(runner)
    graphs._graphs[False].entries[size] = lambda: "plain graph"
    graphs._graphs[True].entries[size] = lambda: "cascading graph"
    context = ForwardContext({}, None, {}, dp_metadata=object(), batch_descriptor=size)
    with override_forward_context(context):
        assert graphs() == expected


def test_padding_to_a_graph_adds_at_most_a_quarter_and_never_128_rows():
    sizes = graph_sizes(2048)
    for rows in range(64, 2049):
        padded = min(size for size in sizes if size >= rows)
        assert padded - rows < min(128, rows / 4)
    assert graph_sizes(40, every_small_one=True) == [*range(1, 33), 40]


def test_only_the_first_graph_gets_a_trial_run():
    tried = []
    graphs = SimpleNamespace(_warmup_for_capture=tried.append)
    warm_up_one_graph_only(SimpleNamespace(cudagraph_manager=graphs))
    for size in 64, 32, 16:
        graphs._warmup_for_capture(size)
    assert tried == [64]
