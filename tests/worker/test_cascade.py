"""Ranks that share collectives choose alike. Each is a thread with a mock card, joined by gloo."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest
import torch.distributed as dist

from vllm_plugin.attention.metadata import PagedMetadataBuilder
from vllm_plugin.worker import agreement, cascade
from vllm_plugin.worker.block_tables import TritonBlockTables

KV_HEADS = 4
GROUPS = "get_tp_group", "get_dp_group"


def runner(has_cascade_tiles, shared_keys):
    builder, tables = object.__new__(PagedMetadataBuilder), object.__new__(TritonBlockTables)
    shape = SimpleNamespace(kv_heads=KV_HEADS)
    builder._workspaces = [SimpleNamespace(shape=shape, cascade=has_cascade_tiles)]
    tables.pinned = SimpleNamespace(estimate_shared_keys=lambda requests, group: shared_keys)
    groups = [[SimpleNamespace(metadata_builders=[builder])]]
    return SimpleNamespace(block_tables=tables, attn_groups=groups, device="cpu")


@pytest.mark.parametrize(
    ("cards", "enough_for", "expected"),
    [
        ([(78, True)], 100, (True, True)),
        ([(132, True)], 100, (True, False)),
        ([(78, True), (132, True)], 100, (True, False)),
        ([(78, True), (132, True)], 132, (True, True)),
        ([(132, True), (132, False)], 1000, (False, False)),
    ],
)
@pytest.mark.parametrize("joined_by", GROUPS)
def test_every_rank_captures_and_picks_the_same_graphs(
    monkeypatch, joined_by, cards, enough_for, expected
):
    """A card is its multiprocessors, and whether its tiles allow cascade attention."""
    store, own = dist.HashStore(), threading.local()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for name in GROUPS:
        monkeypatch.setattr(agreement, name, lambda: SimpleNamespace(world_size=1))
    monkeypatch.setattr(agreement, joined_by, lambda: own.group)
    monkeypatch.setattr(cascade, "runtime_for", lambda *_: SimpleNamespace(limits=own.limits))

    def choose(rank):
        gloo = dist.ProcessGroupGloo(store, rank, len(cards), timedelta(seconds=60))
        own.group = SimpleNamespace(world_size=len(cards), cpu_group=gloo)
        own.limits = SimpleNamespace(multiprocessors=cards[rank][0])
        shared_keys = cascade._LEAST_SPARED * enough_for // KV_HEADS
        policy = cascade.CascadePolicy(runner(cards[rank][1], shared_keys))
        return policy.is_possible, policy.pays_for(np.arange(2))

    with ThreadPoolExecutor(len(cards)) as ranks:
        assert list(ranks.map(choose, range(len(cards)))) == [expected] * len(cards)
