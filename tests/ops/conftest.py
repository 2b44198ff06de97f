from dataclasses import replace

import pytest
import torch

from tests.support import DEVICE
from vllm_plugin.ops import runtime
from vllm_plugin.ops.tiles import MergeTile, TilePolicy


@pytest.fixture(autouse=True)
def fresh_memory_is_poisoned(monkeypatch):
    """An element that a kernel fails to write, or reads before it is written, shows as NaN."""

    def poisoning(allocate):
        def allocate_poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if 0 < tensor.numel() < 1 << 28:
                tensor.fill_(torch.nan if tensor.is_floating_point() else 1 << 30)
            return tensor

        return allocate_poisoned

    monkeypatch.setattr(torch, "empty", poisoning(torch.empty))
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty))
    torch.manual_seed(0)


class SplittingTiles(TilePolicy):
    """Small enough that short sequences take several tiles, turns and parts."""

    def decode(self, shape, query_len, limits):
        return replace(super().decode(shape, query_len, limits), keys=32, min_split=32, programs=1)

    def prefill(self, shape, limits):
        tile = super().prefill(shape, limits)
        return replace(tile, rows=min(tile.rows, 64), keys=32, min_split=32, programs=1)

    def merge(self, shape, tile, limits):
        return MergeTile(rows=16, parts=2, warps=4)


@pytest.fixture
def splitting():
    limits = replace(runtime.make_runtime(torch.device(DEVICE)).limits, multiprocessors=24)
    runtime.configure(runtime.Runtime(limits, SplittingTiles()))
    yield
    runtime.configure(None)


@pytest.fixture(params=["chosen", "splitting"])
def either_tiles(request):
    if request.param == "splitting":
        request.getfixturevalue("splitting")
